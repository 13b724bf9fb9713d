"""Decides from names and shapes alone which of a dataset's arrays are the inputs and the target."""

import re
from collections.abc import Mapping, Sequence

from paceline.spec import DataSpec, SpecError
from paceline.spec.fields import unknown

Shapes = Mapping[str, Sequence[int]]

BUILTIN_PREFIX = "builtin:"
BUILTINS: dict[str, Shapes] = {
    "builtin:breast_cancer": {"x": (569, 30), "y": (569,)},
    "builtin:diabetes": {"x": (442, 10), "y": (442,)},
    "builtin:digits": {"x": (1797, 8, 8), "y": (1797,)},
    "builtin:wine": {"x": (178, 13), "y": (178,)},
}

_INPUT_WORDS = {"x", "input", "inputs", "image", "images", "features", "data"}
_TARGET_WORDS = {"y", "label", "labels", "target", "targets"}


def choose_arrays(shapes: Shapes, data: DataSpec, role: str = "train") -> tuple[str, str]:
    """The names of the inputs and of the target, in the dataset that `data` names as `role`."""
    named = {"features": data.features[0] if data.features else None, "target": data.target}
    if role == "train":
        wrong = {field: name for field, name in named.items() if name and name not in shapes}
        if wrong:
            raise SpecError({f"data.{field}": unknown("array", name, shapes) for field, name in wrong.items()})
    # A validation set may have names of its own: x_test beside x_train.
    inputs, target = (name if name in shapes else None for name in named.values())
    if inputs and inputs == target:
        raise SpecError({"data.features": f'"{target}" is also the target'})
    others = {name: shape for name, shape in shapes.items() if name != inputs}
    flat = [name for name, shape in others.items() if len(shape) == 1]
    if len(shapes) > 1:
        target = target or _by_name(others, _TARGET_WORDS) or _only(list(others)) or _only(flat)
    if target:
        inputs = inputs or find_inputs({name: shape for name, shape in shapes.items() if name != target})
    if not inputs or not target:
        missing = "features" if target else "target"
        arrays = ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
        advice = f"name it in data.{missing}" if len(shapes) > 1 else "it needs both inputs and a target"
        field = f"data.{missing if role == 'train' else role}"
        raise SpecError({field: f"cannot tell the {missing} among the arrays {arrays}; {advice}"})
    return inputs, target


def find_inputs(shapes: Shapes) -> str | None:
    """The array that is plainly the inputs, if there is one."""
    wide = [name for name, shape in shapes.items() if len(shape) > 1]
    return _by_name(shapes, _INPUT_WORDS) or _only(list(shapes)) or _only(wide)


def _by_name(shapes: Shapes, words: set[str]) -> str | None:
    exact = [name for name in shapes if name.lower() in words]
    partial = [name for name in shapes if words & set(re.split(r"[\W_]+", name.lower()))]
    return _only(exact) or _only(partial)


def _only(names: list[str]) -> str | None:
    return names[0] if len(names) == 1 else None
