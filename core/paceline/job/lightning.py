"""A callback for Lightning's Trainer, from the package `lightning` or `pytorch_lightning`."""

from __future__ import annotations

import functools
import importlib
import inspect
import re
import sys
from importlib.util import find_spec
from typing import Any

from paceline import job

CHECKPOINT = "last.ckpt"

# The two packages' classes do not mix. If the script has imported neither yet, the callback is one of both.
_NAMES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_found = [name for name in _NAMES if name in sys.modules] or list(filter(find_spec, _NAMES)) or ["lightning"]
_packages = [importlib.import_module(_NAMES[name]) for name in _found]


class PacelineCallback(*(each.Callback for each in _packages)):  # type: ignore[misc]
    """Reports what the module logs, saves `last.ckpt`, and stops and resumes `fit`. Outside a job it does nothing."""

    def __init__(self) -> None:
        self._step = -1
        self._stopping = False
        for package in _packages if job.output() else ():
            _resume_by_default(package.Trainer)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._step = trainer.global_step

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if trainer.global_step == self._step:  # gradients are being accumulated, and a checkpoint has none
            return
        self._step = trainer.global_step
        if self._step % max(1, trainer.log_every_n_steps) == 0:
            _report(trainer, lambda name: not _is_held_out(name) and not name.endswith("_epoch"))
        self._stopping, due = job.should_stop(), job.should_save()
        if (self._stopping or due) and not trainer.is_last_batch:  # else the epoch's end saves, after its validation
            self._save(trainer)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            _report(trainer, _is_held_out)

    def on_test_end(self, trainer: Any, module: Any) -> None:
        _report(trainer, _is_held_out)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        _report(trainer, lambda name: not _is_held_out(name))
        self._save(trainer)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._save(trainer)

    def _save(self, trainer: Any) -> None:
        if output := job.output():
            trainer.save_checkpoint(output / CHECKPOINT)
            job.save(trainer.global_step)
        if self._stopping:  # what follows `fit()` is for a model that has finished
            raise SystemExit(0)


def _is_held_out(name: str) -> bool:
    return name.startswith(("val", "test"))


def _report(trainer: Any, wanted: Any) -> None:
    if not job.output():
        return
    # Reading these may reduce over the ranks, so every rank does.
    logged, total = trainer.callback_metrics, trainer.estimated_stepping_batches if trainer.training else None
    values = {re.sub(r"^(train|val|test)_", r"\1/", name): value for name, value in logged.items() if wanted(name)}
    if trainer.is_global_zero:
        known = total is not None and 0 < total < float("inf")
        epoch = trainer.current_epoch + 1 if trainer.state.fn == "fit" else None
        job.report(values, trainer.global_step, epoch=epoch, total_steps=total if known else None)


@functools.lru_cache(maxsize=None)  # noqa: UP033 - for Python 3.8
def _resume_by_default(trainer_class: Any) -> None:
    """A callback is called too late to choose the checkpoint, so `Trainer.fit` is wrapped."""
    original = trainer_class.fit
    signature = inspect.signature(original)

    @functools.wraps(original)
    def fit(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        call, output = signature.bind(trainer, *args, **kwargs), job.output()
        ours = any(isinstance(each, PacelineCallback) for each in trainer.callbacks)
        if ours and output and (output / CHECKPOINT).exists() and not trainer.global_step:
            call.arguments["ckpt_path"] = output / CHECKPOINT
            if "weights_only" in signature.parameters:  # the script wrote it, and its hyperparameters may be objects
                call.arguments["weights_only"] = False
        return original(*call.args, **call.kwargs)

    trainer_class.fit = fit
