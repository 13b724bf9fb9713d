"""A callback for Hugging Face's Trainer."""

from __future__ import annotations

import functools
import os
import shutil
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from paceline import job

_TRAINING_NAMES = {"learning_rate": "lr", "train_loss": "mean_loss"}
_NOT_METRICS = ("epoch", "step", "total_flos")


class PacelineCallback(TrainerCallback):  # type: ignore[misc]
    """Reports what the Trainer logs, keeps its checkpoints, and stops and resumes it. Outside a job it does nothing."""

    def __init__(self) -> None:
        self._stopping = self._extra = False
        self._last_extra: Path | None = None
        if job.output():
            _resume_by_default()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if state.is_world_process_zero:
            numbers = {name: value for name, value in (logs or {}).items() if isinstance(value, (int, float))}
            values = {_our_name(name): value for name, value in numbers.items() if _is_metric(name)}
            job.report(values, state.global_step, epoch=state.epoch, total_steps=state.max_steps or None)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            job.report({}, state.global_step, epoch=state.epoch, total_steps=state.max_steps)
        self._stopping, due = job.should_stop(), job.should_save()
        self._extra = (self._stopping or due) and not control.should_save
        control.should_save = control.should_save or self._extra

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A checkpoint that the script did not ask for is kept only until the next.
        last, this = self._last_extra, Path(args.output_dir, f"checkpoint-{state.global_step}")
        if last and last != this and str(last) != state.best_model_checkpoint:
            shutil.rmtree(last, ignore_errors=True)
        self._last_extra, self._extra = this if self._extra else None, False
        job.save(state.global_step)
        if self._stopping:  # what follows `train()` is for a model that has finished
            raise SystemExit(0)


def _is_metric(name: str) -> bool:
    return name not in _NOT_METRICS and not name.endswith(("_runtime", "_per_second", "_preparation_time"))


def _our_name(name: str) -> str:
    split, _, rest = name.partition("_")
    if split in ("eval", "test") and rest:
        return f"{'val' if split == 'eval' else split}/{rest}"
    return f"train/{_TRAINING_NAMES.get(name, name)}"


@functools.lru_cache(maxsize=None)  # noqa: UP033 - for Python 3.8
def _resume_by_default() -> None:
    """A callback is called too late to choose the checkpoint, so `Trainer.train` is wrapped."""
    original = Trainer.train

    @functools.wraps(original)
    def train(trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        callbacks = trainer.callback_handler.callbacks
        if (output := job.output()) and any(isinstance(each, PacelineCallback) for each in callbacks):
            folder = Path(trainer.args.output_dir).resolve()
            if output not in (folder, *folder.parents):
                # Under its own name, so that a script's second Trainer does not resume from its first.
                trainer.args.output_dir = os.fspath(folder := output / folder.name)
            folder.mkdir(parents=True, exist_ok=True)
            last = get_last_checkpoint(folder)
            resume_from_checkpoint = last or (None if resume_from_checkpoint is True else resume_from_checkpoint)
        return original(trainer, resume_from_checkpoint, *args, **kwargs)

    Trainer.train = train
