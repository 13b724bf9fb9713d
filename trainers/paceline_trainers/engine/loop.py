"""The training loop. Every decision in it is made from values that all ranks share."""

import math
import time
from collections.abc import Callable, Iterable
from enum import Enum
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paceline.spec import TrainingSpec
from paceline.spec.fields import unknown
from paceline_trainers.engine import checkpoints
from paceline_trainers.engine.batches import Rows, Splits
from paceline_trainers.engine.errors import TrainingError
from paceline_trainers.engine.group import Group
from paceline_trainers.engine.optimizers import PartOptimizer
from paceline_trainers.engine.pace import Pace
from paceline_trainers.engine.randomness import Noise
from paceline_trainers.engine.reporter import Progress, Reporter, Saved
from paceline_trainers.engine.run import Run
from paceline_trainers.engine.tally import Tally, diverged
from paceline_trainers.engine.trainer import Trainer


class Ending(Enum):
    FINISHED = "finished"
    STOPPED = "stopped"


def resolve_precision(spec: TrainingSpec, device: torch.device) -> None:
    if spec.precision == "auto":
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        spec.precision = "bf16" if native else "fp32"


class Loop:
    """Trains what `build` makes, and writes checkpoints below `folder`. Each carries `code`, a zip."""

    def __init__(
        self,
        build: Callable[[], Trainer],
        spec: TrainingSpec,
        splits: Splits,
        folder: Path,
        *,
        group: Group | None = None,
        reporter: Reporter | None = None,
        description: dict[str, Any] | None = None,
        code: Path | None = None,
        own_code: bool = True,
    ) -> None:
        self._spec = spec = spec.model_copy(deep=True)
        self._splits = splits
        self._folder = folder
        self._group = group = group or Group()
        self._reporter = reporter = reporter or Reporter()
        resolve_precision(spec, group.device)
        torch.use_deterministic_algorithms(spec.deterministic)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.backends.cudnn.benchmark = not spec.deterministic

        noise = Noise(spec.seed, group.device, own_code)
        noise.seed("build")
        self.trainer = trainer = build()
        for name in spec.parts.keys() - trainer.parts.keys():
            raise TrainingError("user_code", f"parts: the trainer has {unknown('part', name, trainer.parts)}")
        self._modules = nn.ModuleList(part.module for part in trainer.parts.values())
        self._modules.extend(each for each in trainer.state.values() if isinstance(each, nn.Module))
        self._modules.to(group.device)
        for source in filter(None, (splits.train, splits.validation)):
            source.to(group.device)

        self._optimizers = {name: PartOptimizer(name, part, spec.part(name)) for name, part in trainer.parts.items()}
        self._tally = Tally(list(trainer.parts))
        self._run = Run(spec, group, noise, splits.train, self._optimizers, self._tally, self._flags, reporter.alive)
        self._steps_per_epoch = trainer.steps_per_epoch(self._run)
        self._run.total_steps = spec.total_steps(self._steps_per_epoch)
        self._writer = checkpoints.Writer(reporter, spec.model_dump(mode="json"), description or {}, code)
        self._pace = Pace(self._run, group)
        self._saved_at = math.inf
        self._best: float | None = None
        self._metrics: dict[str, float | None] = {}

    def train(self, resume: Path | None = None) -> Ending:
        if resume:
            self._restore(resume)
        else:  # the seed gives every rank the same weights only if their processors round alike
            self._share(self._modules.parameters())
        try:
            ending = self._train()
            self._writer.wait()
        finally:
            self._writer.close()
        if ending is Ending.STOPPED and "out_of_time" in self._tally.flags:
            message = f"Stopped at step {self._run.step}, after its limit of {self._spec.time_limit_seconds:g} s."
            raise TrainingError("time_limit", f"{message} Resume it with a larger time_limit_seconds to go on.")
        return ending

    def _train(self) -> Ending:
        run, tally, policy = self._run, self._tally, self._spec.checkpoint
        self._pace.start()
        self._saved_at = time.monotonic()
        self._reporter.started(Progress(self._epoch, run.step, run.total_steps))
        self._modules.train()
        while run.step < run.total_steps:
            for optimizer in self._optimizers.values():
                optimizer.set_rate(run.step, run.total_steps)
            run.enter("step", run.step)
            self.trainer.step(run)
            # On a CPU there is no queue of kernels to keep full, and a slow step should not delay a stop.
            tally.catch_up(before_step=run.step if run.device.type == "cuda" else math.inf)
            run.step += 1

            last = run.step == run.total_steps
            epoch_is_whole = run.step % self._steps_per_epoch == 0
            improved = (epoch_is_whole or last) and self._end_epoch(epoch_is_whole, last)
            due = bool(policy.every_steps and run.step % policy.every_steps == 0)
            due |= bool(epoch_is_whole and policy.every_epochs and self._epoch % policy.every_epochs == 0)
            if last or improved or due or tally.flags:
                self._checkpoint(improved)
            stopping = bool(tally.flags) and not last
            if progress := self._pace.progress(self._epoch, now=last or stopping):
                self._reporter.progress(progress)
            if stopping:
                return Ending.STOPPED
        return Ending.FINISHED

    @property
    def _epoch(self) -> int:
        """The epoch of the last step taken, from 1."""
        return max(1, math.ceil(self._run.step / self._steps_per_epoch))

    def _flags(self) -> tuple[bool, bool, bool]:
        """This rank's wishes, in the order of FLAGS. They ride on the all-reduce. Rank 0 keeps the time."""
        limit, interval = self._spec.time_limit_seconds, self._spec.checkpoint.every_seconds
        timekeeper = self._group.rank == 0
        return (
            self._reporter.stop_requested(),
            bool(timekeeper and limit and self._pace.seconds >= limit),
            bool(timekeeper and interval and time.monotonic() - self._saved_at >= interval),
        )

    def _end_epoch(self, whole: bool, last: bool) -> bool:
        """Score and report the epoch, and say whether it is the best so far."""
        values = self._tally.epoch_values({name: each.rate for name, each in self._optimizers.items()})
        if last:
            self._tally.check_last_updates()
        self._share(self._modules.buffers())
        self._modules.eval()
        values |= self._validate()
        self._run.enter("end_epoch", self._run.step)
        values |= self.trainer.end_epoch(self._run) or {}
        self._modules.train()

        self._metrics = {name: value if math.isfinite(value) else None for name, value in sorted(values.items())}
        self._reporter.epoch(self._epoch, self._run.step, self._pace.epoch_seconds, self._metrics)
        if not math.isfinite(values.get("val/loss", 0.0)):
            raise diverged(f"at step {self._run.step} the validation loss is {values['val/loss']}")
        if whole:  # a job that ends within an epoch may be resumed for the rest of it
            self._tally.begin_epoch()
            self._pace.begin_epoch()
        if advice := self._pace.advice():
            self._reporter.event("advice", advice)
        return self._is_best(values)

    def _validate(self) -> dict[str, float]:
        if not self._splits.validation:
            return {}
        self._run.enter("validation")  # the same noise in every epoch
        outputs = self._run.map(self.trainer.evaluate, Rows.of(self._splits.validation))
        scores = self.trainer.score(outputs)
        # Rank 0's arithmetic decides, as another processor may round a mean differently.
        shared = torch.tensor(list(scores.values()), dtype=torch.float64, device=self._group.device)
        self._group.broadcast(shared)
        return {f"val/{name}": value for name, value in zip(scores, shared.tolist(), strict=True)}

    def _is_best(self, values: dict[str, float]) -> bool:
        if not (best := self._spec.best or self.trainer.best):
            return False
        names = (best.metric, best.metric.replace("val/", "train/", 1))
        if self._spec.best and self._splits.validation and best.metric not in values:
            raise TrainingError(
                "user_code", f"best.metric: the trainer reports {unknown('metric', best.metric, values)}"
            )
        value = next((values[name] for name in names if name in values), math.nan)
        if not math.isfinite(value):
            return False
        score = value if best.mode == "min" else -value
        improved = self._best is None or score < self._best
        self._best = score if improved else self._best
        return improved

    def _share(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            dense = tensor.detach().contiguous()
            self._group.broadcast(dense)
            tensor.detach().copy_(dense)

    def _checkpoint(self, improved: bool) -> None:
        run = self._run
        self._tally.catch_up()
        self._tally.flags.discard("checkpoint")
        checkpoints.check_weights(self.trainer.parts, self._group, run.step)
        if self._group.rank == 0:
            state = {
                "step": run.step,
                "draws": run.draws,
                "best": self._best,
                "metrics": self._metrics,
                "pace": self._pace.state_dict(),
                "tally": self._tally.state_dict(),
                "optimizers": {name: each.optimizer.state_dict() for name, each in self._optimizers.items()},
                "trainer": {name: each.state_dict() for name, each in self.trainer.state.items()},
            }
            folder = self._folder / f"step-{run.step}"
            saved = Saved(
                folder, self._epoch, run.step, self._steps_per_epoch, self._pace.seconds, improved, self._metrics
            )
            self._writer.save(saved, self.trainer.parts, state)
        self._saved_at = time.monotonic()

    def _restore(self, folder: Path) -> None:
        checkpoints.load_weights(self.trainer.parts, folder)
        state = checkpoints.load_state(folder)
        self._run.step, self._run.draws = state["step"], state["draws"]
        self._best, self._metrics = state["best"], state["metrics"]
        self._pace.load_state_dict(state["pace"])
        self._tally.load_state_dict(state["tally"])
        for name, each in self._optimizers.items():
            each.optimizer.load_state_dict(state["optimizers"][name])
        for name, stateful in self.trainer.state.items():
            stateful.load_state_dict(state["trainer"][name])
