"""What a script can tell Paceline. Outside a job, these functions do nothing.

It needs only the standard library of Python 3.8 or later, so that it can be imported in any environment.
"""

from __future__ import annotations

import itertools
import math
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import SupportsFloat, SupportsInt

from paceline.job.connection import ask, greet, tell

__all__ = ["output", "report", "save", "should_save", "should_stop"]

_calls = {"stop": itertools.count(1), "save": itertools.count(1)}

greet()


def output() -> Path | None:
    """The output folder, which is the job's checkpoint; None outside a job."""
    return Path(os.environ["PACELINE_OUTPUT"]) if "PACELINE_CONTROL" in os.environ else None


def report(
    values: Mapping[str, SupportsFloat],
    step: SupportsInt | None = None,
    *,
    epoch: SupportsFloat | None = None,
    total_steps: SupportsInt | None = None,
) -> None:
    """Add a point to the job's curves. Without `step`, it is one more than the last.

    Reports for one step are merged. Where several ranks report the same name, the lowest rank's value counts.
    """
    if not output():
        return
    numbers = {}
    for name, value in values.items():
        try:
            numbers[str(name)] = float(value.detach() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, RuntimeError):  # a mistake in a metric is not worth the run
            warnings.warn(f"job.report leaves out {name}, which is not one number", stacklevel=2)
    whole_epoch = None if epoch is None else math.ceil(float(epoch))
    tell("report", values=numbers, step=_whole(step), epoch=whole_epoch, total_steps=_whole(total_steps))


def save(step: SupportsInt | None = None) -> None:
    """Say that the output folder is whole. It returns once the folder has been copied, and the upload goes on.

    Call it on every rank that writes there. If only rank 0 writes, it alone may call.
    """
    ask("save", step=_whole(step))


def should_stop() -> bool:
    """Whether to save and exit, as the job is being paused or preempted. It turns true at the same call on every rank.

    A script that calls this is asked to stop through it, and gets no SIGTERM.
    """
    return ask("poll", question="stop", call=next(_calls["stop"]))


def should_save() -> bool:
    """True once, at the same call on every rank, when `checkpoint.every_seconds` have passed since the last save."""
    return ask("poll", question="save", call=next(_calls["save"]))


def _whole(number: SupportsInt | None) -> int | None:
    return None if number is None else int(number)
