"""A callback for Lightning's Trainer, from the package `lightning` or `pytorch_lightning`."""

from __future__ import annotations

import importlib
import inspect
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from paceline import job
from paceline.job.lightning_place import Place
from paceline.job.trainings import TrainingCall, Trainings, moved
from paceline.job.wrapping import replaced, wrapped

CHECKPOINT = "last.ckpt"
_PLACE = "paceline"

# The two packages' classes do not mix. If the script has imported neither yet, the callback is one of both.
_NAMES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_found = [name for name in _NAMES if name in sys.modules] or list(filter(find_spec, _NAMES)) or ["lightning"]
_packages = [importlib.import_module(_NAMES[name]) for name in _found]


class PacelineCallback(*(each.Callback for each in _packages)):  # type: ignore[misc]
    """Reports what the module logs, saves `last.ckpt`, and stops and resumes `fit`. Outside a job it does nothing.

    `name` tells this fit from the script's others, if a later attempt does not make the same calls in the same order.
    """

    _name: str | None = None
    _fit: _Fit | None = None

    def __init__(self, name: str | None = None) -> None:
        self._name = name

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        is_tuning = any(getattr(each, "_early_exit", False) for each in trainer.callbacks)  # as `Tuner.lr_find` is
        if (output := job.output()) and stage == "fit" and not is_tuning and not trainer.fast_dev_run:
            self._fit = _Fit(trainer, output, self._name)

    def teardown(self, *_: Any, **__: Any) -> None:
        if self._fit:
            self._fit.wrappers.close()
            self._fit = None

    def on_exception(self, *_: Any) -> None:
        self.teardown()

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if self._fit:
            self._fit.start()

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._fit and self._fit.place_to_save:
            checkpoint[_PLACE] = self._fit.place_to_save

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        resuming = self._fit is not None and self._fit.take_place(checkpoint)
        for callback in trainer.checkpoint_callbacks:
            state = checkpoint["callbacks"].get(callback.state_key, {})
            if (output := job.output()) and state.get("dirpath") and state.get("best_model_path"):
                _follow_models(callback, state, output, resuming)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if self._fit and trainer.global_step != self._fit.reported_step:
            self._fit.reported_step = trainer.global_step
            if trainer.global_step % max(1, trainer.log_every_n_steps) == 0:
                self._report(trainer, lambda name: not _is_held_out(name) and not name.endswith("_epoch"))

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._report(trainer, lambda name: not _is_held_out(name))

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            self._report(trainer, _is_held_out)

    def on_test_end(self, trainer: Any, module: Any) -> None:
        self._report(trainer, _is_held_out)

    def _report(self, trainer: Any, wanted: Callable[[str], bool]) -> None:
        if not (output := job.output()):
            return
        # Reading these may reduce over the ranks, so every rank does.
        logged, total = trainer.callback_metrics, trainer.estimated_stepping_batches if trainer.training else None
        values = {re.sub(r"^(train|val|test)_", r"\1/", name): value for name, value in logged.items() if wanted(name)}
        if trainer.is_global_zero and self._fit:
            steps, epochs = self._fit.training.steps_before, self._fit.training.epochs_before
            total = steps + total if total is not None and 0 < total < float("inf") else None
            job.report(values, steps + trainer.global_step, epoch=epochs + trainer.current_epoch + 1, total_steps=total)
        elif trainer.is_global_zero:
            Trainings(output).report_between(values)


class _Fit:
    """One call of `fit`. The one that saved last has `last.ckpt`, and each of the others has `fit-N.ckpt`."""

    def __init__(self, trainer: Any, output: Path, name: str | None) -> None:
        self._trainer, self._output = trainer, output
        claimed = None
        if trainer.is_global_zero:
            trainings = Trainings(output)
            claimed = trainings, trainings.claim(name, _traits(trainer))
        self._trainings, self.training = trainer.strategy.broadcast(claimed)
        self._place = Place(trainer, self._between)
        self.place_to_save: dict[str, Any] | None = None
        self.reported_step = -1
        self._is_loading = self._has_loaded = False
        self.wrappers = ExitStack()
        self._place.watch_loader(self.wrappers)

        # Before there was a list, a script had one fit, and `last.ckpt` was its checkpoint.
        unlisted = self.training.number == 1 and not self._trainings.furthest_step
        path = output / CHECKPOINT if unlisted else self._path(self.training)
        resumes = (unlisted or self.training.step is not None) and path.exists()
        self._resumes_from = path if trainer.strategy.broadcast(resumes) else None
        if self._resumes_from:
            connector = trainer._checkpoint_connector
            self._read = connector.resume_start
            self.wrappers.enter_context(replaced(connector, "resume_start", self._read_own_first))

    def _path(self, training: TrainingCall) -> Path:
        return self._output / (CHECKPOINT if training.details.get("is_last") else f"fit-{training.number}.ckpt")

    def _read_own_first(self, *args: Any, **kwargs: Any) -> None:
        if self._has_loaded:
            self._read(*args, **kwargs)
        else:
            self._is_loading = self._has_loaded = True
            self._read_own()

    def _read_own(self) -> None:
        # The script wrote it, and its hyperparameters may be objects.
        options = {"weights_only": False} if "weights_only" in inspect.signature(self._read).parameters else {}
        self._read(self._resumes_from, **options)

    def take_place(self, checkpoint: dict[str, Any]) -> bool:
        """Whether this is the checkpoint that the fit resumes from."""
        is_own, self._is_loading = self._is_loading, False
        if is_own and _PLACE in checkpoint:
            self._place.load(checkpoint[_PLACE], checkpoint)
        return is_own

    def start(self) -> None:
        """Only now, as a `LearningRateFinder` runs the same loop before this."""
        if self._has_loaded and not self._trainer._checkpoint_connector._loaded_checkpoint:  # the finder dropped it
            self._read_own()
        self._place.watch_epochs(self.wrappers)
        self.wrappers.enter_context(wrapped(self._trainer.fit_loop, "run", self._run))

    def _run(self, run: Callable[[], None]) -> None:
        self.reported_step = self._trainer.global_step
        self._trainings.line_up(self.training, self._trainer.global_step, self._trainer.current_epoch)
        if self._place.run(run) or (self._resumes_from and self.training.step is None):
            self._save(finished=True, stopping=job.should_stop())

    def _between(self, new_epoch: bool) -> None:
        stopping, due = job.should_stop(), job.should_save()
        if stopping or due or new_epoch:
            self._save(finished=False, stopping=stopping)

    def _save(self, finished: bool, stopping: bool) -> None:
        trainer, last = self._trainer, self._output / CHECKPOINT
        if not self.training.details.get("is_last"):
            self._take_over(last)
        self.place_to_save = self._place.state()
        trainer.save_checkpoint(last)
        self.place_to_save, self.training.details["finished"] = None, finished
        epoch = trainer.fit_loop.epoch_progress.current.started
        self._trainings.save(self.training, trainer.global_step, epoch, trainer.is_global_zero)
        if stopping:  # what follows `fit()` is for a model that has finished
            raise SystemExit(0)

    def _take_over(self, last: Path) -> None:
        # A sharded checkpoint is a folder, of which each node has a part.
        moves = self._trainer.is_global_zero or (self._trainer.local_rank == 0 and last.is_dir())
        for other in self._trainings.all:
            if other.details.pop("is_last", False) and moves and last.exists():
                last.replace(self._path(other))
        self.training.details["is_last"] = True
        self._trainer.strategy.barrier()


def _traits(trainer: Any) -> Iterator[object]:
    """What usually differs between a script's fits, and stays the same between its attempts."""
    yield from (type(trainer.lightning_module).__name__, trainer.default_root_dir)
    yield from (getattr(each, name, None) for each in trainer.checkpoint_callbacks for name in ("dirpath", "filename"))
    for owner in (trainer.lightning_module, trainer.datamodule):
        yield [each for each in getattr(owner, "hparams", {}).items() if isinstance(each[1], (int, float, str))]


def _follow_models(callback: Any, state: dict[str, Any], output: Path, resuming: bool) -> None:
    """Correct the paths in a ModelCheckpoint's state, as it forgets its best models if its folder is another."""
    old = os.fspath(state["dirpath"])
    best = os.path.relpath(state["best_model_path"], old)
    if "://" in old:
        new = old
    elif folder := moved(old, output, holding=best) or (Path(old, best).exists() and old):
        new = os.path.realpath(folder)
    else:
        if resuming:
            advice = "Give it a dirpath in $PACELINE_OUTPUT."
            warnings.warn(f"ModelCheckpoint's {best} was not stored, so it starts anew. {advice}", stacklevel=2)
            state.update(dirpath=callback.dirpath, best_model_path="", best_model_score=None, best_k_models={})
            state.update(kth_best_model_path="", last_model_path="")
        return
    for key in ("dirpath", "best_model_path", "kth_best_model_path", "last_model_path"):
        state[key] = os.fspath(state.get(key) or "").replace(old, new, 1)
    state["best_k_models"] = {path.replace(old, new, 1): score for path, score in state["best_k_models"].items()}
    if resuming:  # a logger has numbered a new folder for this attempt
        callback.dirpath = new


def _is_held_out(name: str) -> bool:
    return name.startswith(("val", "test"))
