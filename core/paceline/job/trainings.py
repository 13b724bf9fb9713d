"""A script may train several times, as for folds. This list tells a later attempt which training each call is.

It is a file in the output folder, so it is stored together with the checkpoints that it names. Rank 0 keeps it.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from paceline import job
from paceline.job.connection import ask

FILE = "paceline-trainings.json"
_WORKING_FOLDER = Path.cwd()
_TIME_OF_DAY = re.compile(
    r"(20\d\d\D?\d\d|[A-Z][a-z]{2})\D?\d\d(\D?\d\d){2,3}(\.\d+)?|(?<![\d.])[12]\d{9}(\d{3}|\.\d+)?(?!\d)"
)
"""As scripts put it in the names of folders: 2027-01-31/09-30-00, Jan31_09-30-00, or the seconds since 1970."""


@dataclass
class TrainingCall:
    """One call of `fit()` or `train()`."""

    number: int
    label: str
    attempt: str
    """The last attempt that made this call."""
    steps_before: int = 0
    epochs_before: int = 0
    """These two are added to its own counts, so that the job's keep rising from one training to the next."""
    step: int | None = None
    epoch: int = 0
    """The job's counts at its last save."""
    details: dict[str, Any] = field(default_factory=dict)


class Trainings:
    def __init__(self, output: Path) -> None:
        self.output = output
        found = json.loads((output / FILE).read_text()) if (output / FILE).exists() else []
        self.all = [TrainingCall(**each) for each in found]

    def claim(self, name: str | None, traits: Iterable[object]) -> TrainingCall:
        """The training that an earlier attempt began at this call, or else a new one.

        Calls are told apart by their `name`, or by their `traits` and the command's arguments, and then by their order.
        """
        attempt = _attempt()
        label = f"name {name}" if name else _digest([Path(sys.argv[0]).name, *sys.argv[1:], *traits])
        free = [each for each in self.all if each.attempt != attempt]
        same = [each for each in free if each.label == label]
        # Traits may hold a random id. A finished training is then done again, but the unfinished one goes on.
        place = len(self.all) - len(free)
        unfinished = [each for each in free if not name and each.details.get("place") == place and self._is_open(each)]
        if not (found := same or unfinished):
            self.all.append(TrainingCall(len(self.all) + 1, label, attempt))
        training = found[0] if found else self.all[-1]
        training.label, training.attempt, training.details["place"] = label, attempt, place
        self.write()
        return training

    def _is_open(self, training: TrainingCall) -> bool:
        return training.step is not None and not training.details.get("finished")

    def line_up(self, training: TrainingCall, step: int, epoch: int) -> None:
        """Have a training that starts at its own `step` and `epoch` count on from the others."""
        if training.step is None:
            training.steps_before = max(0, self.furthest_step - step)
            training.epochs_before = max(0, max(each.epoch for each in self.all) - epoch)

    @property
    def furthest_step(self) -> int:
        return max((each.step or 0 for each in self.all), default=0)

    def save(self, training: TrainingCall, step: int, epoch: int, is_rank_zero: bool) -> None:
        training.step, training.epoch = training.steps_before + step, training.epochs_before + epoch
        if is_rank_zero:
            self.write()
        ask("save", step=training.step, training=training.number)  # the best is chosen within one training

    def write(self) -> None:
        self.output.mkdir(parents=True, exist_ok=True)
        (self.output / FILE).write_text(json.dumps([asdict(each) for each in self.all], indent=1) + "\n")

    def report_between(self, values: Mapping[str, Any]) -> None:
        """Report what was measured outside a training, unless an earlier attempt did so and trained on."""
        reached = max((each.number for each in self.all if each.attempt == _attempt()), default=0)
        if all(each.step is None for each in self.all[reached:]):
            job.report(values, self.furthest_step)


def moved(folder: str, output: Path, holding: str = "") -> Path | None:
    """Where a folder of an earlier attempt is in this one, if it was stored and still has the file `holding`."""
    parts, roots = Path(folder).parts, (output, _WORKING_FOLDER, output.parent, _WORKING_FOLDER.parent)
    places = (root.joinpath(*parts[start:]) for start in range(1, len(parts) + 1) for root in roots)
    return next((each for each in places if each.name == parts[-1] and (each / holding).exists()), None)


def _attempt() -> str:
    return f"{os.environ.get('PACELINE_ATTEMPT')}.{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"


def _digest(traits: Iterable[object]) -> str:
    """Of the traits without the folders and times, which differ in each attempt. A hash, as one may be secret."""
    text = "\n".join(map(str, traits))
    folders = {
        path: name for name, path in os.environ.items() if name.startswith(("PACELINE_OUTPUT", "PACELINE_INPUT"))
    }
    folders.update({str(_WORKING_FOLDER): ".", str(_WORKING_FOLDER.parent): ".."})
    for path in sorted(folders, key=len, reverse=True):
        text = text.replace(path, folders[path])
    return hashlib.sha256(_TIME_OF_DAY.sub("", text).encode(errors="replace")).hexdigest()[:16]
