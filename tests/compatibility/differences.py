"""Compares JSON that a release gave with today's, which may have more fields."""

import math


def differences(released, current, tolerance=0.0, path=""):
    """A line for each value that is missing or has changed. `tolerance` is for floats, and is relative above 1."""
    if isinstance(released, dict) and isinstance(current, dict):
        for key, value in released.items():
            if key in current:
                yield from differences(value, current[key], tolerance, f"{path}.{key}")
            else:
                yield f"{path}.{key} is missing"
    elif isinstance(released, list) and isinstance(current, list) and len(released) == len(current):
        for index, pair in enumerate(zip(released, current, strict=True)):
            yield from differences(*pair, tolerance, f"{path}[{index}]")
    elif isinstance(released, float) and isinstance(current, float):
        if not math.isclose(released, current, rel_tol=tolerance, abs_tol=tolerance):
            yield f"{path} was {released}, and is {current}"
    elif released != current:
        yield f"{path} was {released!r:.300}, and is {current!r:.300}"
