"""Finds the arrays of a file of transitions, from their names and shapes alone."""

from collections.abc import Mapping, Sequence

from paceline.spec import SpecError

ARRAYS = {
    "observations": ("observation", "obs"),
    "actions": ("action",),
    "rewards": ("reward",),
    "next_observations": ("next_observation", "next_obs"),
    "terminated": ("terminals", "terminations"),
    "truncated": ("timeouts", "truncations"),
}
"""Each with the other names that it goes by."""


def choose_transitions(shapes: Mapping[str, Sequence[int]]) -> dict[str, str]:
    """The file's own name for each of ARRAYS."""
    by_lower = {name.lower(): name for name in shapes}
    names = {
        array: by_lower[alias] for array, others in ARRAYS.items() for alias in (*others, array) if alias in by_lower
    }
    if missing := [array for array in ARRAYS if array not in names]:
        has = f"lacks {', '.join(missing)} and has {', '.join(list(shapes)[:20])}" if shapes else "holds no arrays"
        raise _refusal(f"transitions are a .npz with the arrays {', '.join(ARRAYS)}; this dataset {has}")
    found = {array: tuple(shapes[name]) for array, name in names.items()}
    first = f"{names['observations']} has the shape {found['observations']}"
    for array, shape in found.items():
        has = f"{names[array]} has the shape {shape}"
        if not shape or shape[:1] != found["observations"][:1]:
            raise _refusal(f"each array needs a row for each transition, but {has} and {first}")
        if array in ("rewards", "terminated", "truncated") and shape[1:] not in ((), (1,)):
            raise _refusal(f"{has}, and must have one number a row")
        if array == "next_observations" and shape != found["observations"]:
            raise _refusal(f"{has}, but {first}")
    return names


def _refusal(message: str) -> SpecError:
    return SpecError({"data.train": message})
