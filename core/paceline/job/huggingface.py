"""A callback for Hugging Face's Trainer."""

from __future__ import annotations

import functools
import logging
import math
import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list
from safetensors.torch import load_file, save_file
from transformers import Trainer, TrainerCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import TrainOutput, get_last_checkpoint

from paceline import job
from paceline.job.trainings import TrainingCall, Trainings, moved
from paceline.job.wrapping import replaced, wrapped

OWN_SAVES = "resume"
"""The folder for the checkpoints that the script did not ask for. There, they push none of its own out."""
UNSAVED = "paceline-unsaved.safetensors"
"""In a checkpoint's folder, the weights that change in training and that the Trainer leaves out."""
_TRAINING_NAMES = {"learning_rate": "lr", "train_loss": "mean_loss"}
_NOT_METRICS = ("epoch", "step", "total_flos")


class PacelineCallback(TrainerCallback):  # type: ignore[misc]
    """Reports what the Trainer logs, keeps its checkpoints, and stops and resumes it. Outside a job it does nothing.

    `name` tells this training from the script's others, if a later attempt does not make the same calls in order.
    """

    _name: str | None = None
    _train: _Train | None = None

    def __init__(self, name: str | None = None) -> None:
        self._name = name
        if job.output():
            _resume_by_default()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._train:
            self._train.begin()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if state.is_world_process_zero and (output := job.output()):
            numbers = {name: value for name, value in (logs or {}).items() if isinstance(value, (int, float))}
            values = {_our_name(name): value for name, value in numbers.items() if _is_metric(name)}
            self._train.report(values) if self._train else Trainings(output).report_between(values)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._train:
            self._train.current, self._train.epoch_has_ended = None, False
            self._train.report({})

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._train:
            self._train.epoch_has_ended = True

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._train and not self._train.is_done:
            self._train.current = None

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._train:
            self._train.note_save()


class _Train:
    """One call of `train`."""

    def __init__(self, trainer: Any, output: Path, name: str | None, trial: Any) -> None:
        self._trainer, self._output, self._trial = trainer, output, trial
        claimed: list[Any] = [None]
        if trainer.is_world_process_zero():
            trainings = Trainings(output)
            if trial is not None:  # a search may try other values in the next attempt
                name = f"a trial of attempt {os.environ.get('PACELINE_ATTEMPT')}"
            training = trainings.claim(name, [type(trainer.model).__name__, trainer.args.output_dir])
            _choose_folders(trainings, training, Path(trainer.args.output_dir).resolve())
            claimed = [(trainings, training)]
        self._trainings, self._training = broadcast_object_list(claimed)[0]
        self._details = self._training.details
        trainer.args.output_dir = os.fspath(output / self._details["output_dir"])
        self._folder = Path(trainer._get_output_dir(trial)) if trial else output / self._details["checkpoints"]
        self._folder.mkdir(parents=True, exist_ok=True)
        self._resumes_from = output / self._details["last"] if "last" in self._details else None
        self.current: Path | None = None
        """A checkpoint from which training would go on exactly as it will from here."""
        self.is_done = self.epoch_has_ended = self._script_has_saved = False

    def run(self, train: Callable[[Any], Any], asked: Any) -> Any:
        trainer, start = self._trainer, self._start(asked)
        with ExitStack() as stack:
            stack.enter_context(wrapped(trainer, "_get_output_dir", lambda _: os.fspath(self._folder)))
            stack.enter_context(wrapped(trainer, "_maybe_log_save_evaluate", self._after_step))
            if self._resumes_from:
                stack.enter_context(wrapped(trainer, "set_initial_training_values", self._plan))
                stack.enter_context(replaced(trainer.args, "eval_on_start", False))
                logging.getLogger("transformers.trainer").addFilter(_is_not_about_a_moved_best)
            result = train(start)
            if self.is_done:
                trainer._load_rng_state(start)
                trainer.state.log_history[-1].update(self._details["result"][2])
                return TrainOutput(*self._details["result"])
            self._details["result"] = [result[0], result[1], result[2]]
            self._save(finished=True, stopping=job.should_stop())
        return result

    def _start(self, asked: Any) -> Any:
        if self._resumes_from:
            return os.fspath(self._resumes_from)
        if asked is not True:
            return asked
        # `True` goes on from the folder's last training, unless that said it too, and so it is only there for a retry.
        self._details["says_resume"] = True
        earlier = [each.details for each in self._trainings.all[: self._training.number - 1]]
        earlier = [each for each in earlier if each.get("output_dir") == self._details["output_dir"] and "last" in each]
        return os.fspath(self._output / earlier[-1]["last"]) if earlier and "says_resume" not in earlier[0] else None

    def _plan(self, plan: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
        """A finished training gets no epochs, as the Trainer would go on past an early stop, or past `max_steps`."""
        values = plan()
        saved = self._saved_state()
        is_over = saved.global_step < saved.max_steps or values[-1] <= saved.global_step
        self.is_done = bool(self._details.get("finished")) and is_over
        return (0, *values[1:]) if self.is_done or values[-1] <= saved.global_step else values

    def _saved_state(self) -> Any:
        return TrainerState.load_from_json(f"{self._resumes_from}/{TRAINER_STATE_NAME}")

    def begin(self) -> None:
        state = self._trainer.state
        self._trainings.line_up(self._training, state.global_step, math.ceil(state.epoch or 0))
        if not self._resumes_from:
            return
        self.current = self._resumes_from
        saved = self._saved_state()
        if batches := self._details.get("batches"):  # TRL would work it out, and overlook an epoch's short last step
            self._trainer._step, self._trainer._buffered_inputs = batches, []
        if (file := self._resumes_from / UNSAVED).exists():
            stored = load_file(file)
            for name, weight in _unsaved_weights(self._trainer).items():
                weight.copy_(stored.get(name, weight))
        if saved.best_model_checkpoint and (best := moved(saved.best_model_checkpoint, self._output)):
            state.best_model_checkpoint = os.fspath(best)
        for callback in self._trainer.callback_handler.callbacks:  # such as the count of early stopping
            if isinstance(kept := saved.stateful_callbacks.get(type(callback).__name__), dict):
                vars(callback).update(kept.get("attributes", {}))

    def report(self, values: dict[str, float]) -> None:
        state, steps = self._trainer.state, self._training.steps_before
        if state.is_world_process_zero and not self.is_done:
            epoch = self._training.epochs_before + (state.epoch or 0)
            total = steps + state.max_steps if state.max_steps else None
            job.report(values, steps + state.global_step, epoch=epoch, total_steps=total)

    def note_save(self) -> None:
        self._script_has_saved = True
        if not self._trainer.args.save_only_model:
            self.current = self._folder / f"checkpoint-{self._trainer.state.global_step}"

    def _after_step(self, log_evaluate_and_save: Callable[[], None]) -> None:
        """The Trainer comes here after each step, and once more after each epoch."""
        log_evaluate_and_save()
        control, epoch = self._trainer.control, self._trainer.state.epoch or 0
        epoch_is_ending = not self.epoch_has_ended and (control.should_epoch_stop or epoch == int(epoch))
        # Else there is more to do for this step.
        if not (epoch_is_ending or control.should_training_stop or _has_completions_left(self._trainer)):
            stopping, due = job.should_stop(), job.should_save()
            if stopping or due or self._script_has_saved:
                self._save(finished=False, stopping=stopping)

    def _save(self, finished: bool, stopping: bool) -> None:
        trainer, state = self._trainer, self._trainer.state
        # With `save_total_limit=1`, the Trainer ends by deleting its last checkpoint unless that is the best.
        deleted = finished and trainer.args.save_total_limit == 1 and state.best_model_checkpoint
        if not self.current or (deleted and os.fspath(self.current) != state.best_model_checkpoint):
            self.current = self._write_own()
        if trainer.args.should_save and (weights := _unsaved_weights(trainer)):
            save_file({name: each.contiguous() for name, each in weights.items()}, self.current / UNSAVED)
        trainer.accelerator.wait_for_everyone()
        for stale in (self._folder / OWN_SAVES).glob("checkpoint-*") if trainer.is_local_process_zero() else ():
            if stale != self.current:
                shutil.rmtree(stale, ignore_errors=True)
        self._details.update(last=os.path.relpath(self.current, self._output), finished=finished)
        if hasattr(trainer, "_buffered_inputs"):
            self._details["batches"] = 0 if _has_completions_left(trainer) else trainer._step
        self._script_has_saved, epoch = False, math.ceil(state.epoch or 0)
        self._trainings.save(self._training, state.global_step, epoch, trainer.is_world_process_zero())
        if stopping:  # what follows `train()` is for a model that has finished
            raise SystemExit(0)

    def _write_own(self) -> Path:
        trainer, state, folder = self._trainer, self._trainer.state, self._folder / OWN_SAVES
        with ExitStack() as stack:
            stack.enter_context(wrapped(trainer, "_get_output_dir", lambda _: os.fspath(folder)))
            stack.enter_context(replaced(state, "best_model_checkpoint", state.best_model_checkpoint))
            for name, value in {"save_only_model": False, "push_to_hub": False, "save_total_limit": None}.items():
                stack.enter_context(replaced(trainer.args, name, value))
            trainer._save_checkpoint(trainer.model_wrapped, self._trial)
        written = folder / f"checkpoint-{state.global_step}"
        if trainer.args.should_save:  # the Trainer may have taken this one for its best
            state.save_to_json(os.fspath(written / TRAINER_STATE_NAME))
        return written


def _has_completions_left(trainer: Any) -> bool:
    """TRL's GRPO and RLOO may train for several steps on what they have generated, and no checkpoint has that."""
    args = trainer.args
    batches = (getattr(args, "steps_per_generation", None) or 1) * getattr(args, "num_iterations", 1)
    return bool(getattr(trainer, "_buffered_inputs", None) and getattr(trainer, "_step", 0) % batches)


def _unsaved_weights(trainer: Any) -> dict[str, Any]:
    """Those of a loss of sentence-transformers, such as SoftmaxLoss, and of a reference model that TRL moves."""
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:  # no rank has them whole
        return {}
    losses: dict[str, Any] = loss if isinstance(loss := getattr(trainer, "loss", None), dict) else {"": loss}
    modules = [(f"loss.{name}", each) for name, each in losses.items() if hasattr(each, "named_parameters")]
    weights = [pair for name, each in modules for pair in each.named_parameters(name) if pair[1].requires_grad]
    if getattr(trainer.args, "sync_ref_model", False) and getattr(trainer, "ref_model", None) is not None:
        weights += trainer.ref_model.named_parameters("reference")
    saved = set(map(id, trainer.model.parameters()))
    return dict({id(each): (name, each.data) for name, each in weights if id(each) not in saved}.values())


def _choose_folders(trainings: Trainings, training: TrainingCall, given: Path) -> None:
    """Note its `output_dir`, which lies in the output folder, and a folder for its checkpoints alone."""
    output, details = trainings.output.resolve(), training.details
    others = [each.details for each in trainings.all if each is not training and each.step is not None]
    details["given"] = os.path.relpath(given)
    if output in (given, *given.parents):
        details["output_dir"] = os.path.relpath(given, output)
    elif "output_dir" not in details:
        shared = [each["output_dir"] for each in others if each.get("given") == details["given"]]
        is_taken = any(each.get("output_dir") == given.name for each in others)
        details["output_dir"] = shared[0] if shared else f"{given.name}-{training.number}" if is_taken else given.name
    if training.step is None:
        folder = details["output_dir"]
        is_taken = any(each.get("checkpoints") == folder for each in others)
        details["checkpoints"] = f"{folder}/train-{training.number}" if is_taken else folder
        # Before there was a list, a folder had one training, and its last checkpoint was that training's.
        if not is_taken and (output / folder).is_dir() and (last := get_last_checkpoint(output / folder)):
            details["last"] = os.path.relpath(last, output)


def _is_not_about_a_moved_best(record: logging.LogRecord) -> bool:
    """The Trainer says that it has lost the best checkpoint, just before `begin` finds it again."""
    return "recorded in the resumed state does not exist" not in record.getMessage()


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
    def train(trainer: Any, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        ours = [each for each in trainer.callback_handler.callbacks if isinstance(each, PacelineCallback)]
        if not (ours and (output := job.output())):
            return original(trainer, resume_from_checkpoint, trial, *args, **kwargs)
        call = _Train(trainer, output, ours[0]._name, trial)
        with replaced(ours[0], "_train", call):
            return call.run(lambda start: original(trainer, start, trial, *args, **kwargs), resume_from_checkpoint)

    Trainer.train = train
