"""A trainer that is ready to take steps and be scored: on its device, with its optimizers, alike on all ranks."""

import gc
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from paceline.errors import unknown
from paceline.formats.figures import Figure
from paceline.spec import TrainingSpec
from paceline_trainers.engine import checkpoints
from paceline_trainers.engine.batches import Batch, Rows, Source, Splits
from paceline_trainers.engine.buffers import RunningBuffers
from paceline_trainers.engine.compile.compiled_steps import CompiledSteps
from paceline_trainers.engine.compile.compiling import choose, compile_networks
from paceline_trainers.engine.compile.kernels import KernelFolders
from paceline_trainers.engine.deferred import Deferred
from paceline_trainers.engine.distributed.group import Group
from paceline_trainers.engine.errors import TrainingError
from paceline_trainers.engine.optim.ema import WeightEMA
from paceline_trainers.engine.optim.optimizers import PartOptimizer, check_groups
from paceline_trainers.engine.optim.schedules import Schedule
from paceline_trainers.engine.randomness import Seeder
from paceline_trainers.engine.reporting.metrics import FLAGS, MetricAccumulator
from paceline_trainers.engine.reporting.reporter import Reporter
from paceline_trainers.engine.run import Run
from paceline_trainers.engine.trainer import Stateful, Trainer

if TYPE_CHECKING:
    from paceline_trainers.engine.distributed.weights import ShardedWeights


def resolve_precision(spec: TrainingSpec, device: torch.device) -> str:
    """The precision that `spec` trains in on this device."""
    if spec.precision != "auto":
        return spec.precision
    return "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


class TrainState:
    def __init__(
        self,
        build: Callable[[], Trainer],
        spec: TrainingSpec,
        splits: Splits,
        group: Group,
        own_code: bool,
        reporter: Reporter,
        flags: Callable[[], tuple[bool, ...]] = lambda: (False,) * len(FLAGS),
        kernels: KernelFolders | None = None,
    ) -> None:
        kernels = kernels or KernelFolders()
        self._group, self._reporter, self._has_stepped = group, reporter, False
        spec = spec.replace(precision=resolve_precision(spec, group.device))
        torch.use_deterministic_algorithms(spec.deterministic)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.backends.cudnn.benchmark = not spec.deterministic
        # Autograd orders its work by numbers that each thread counts for itself. On a GPU's own thread, the order of
        # a gradient penalty's sums would depend on how many chunks the process has seen.
        torch.autograd.set_multithreading_enabled(False)

        seeder = Seeder(spec.seed, group.device, own_code)
        seeder.seed("build")
        self.trainer = trainer = build()
        for name in spec.parts.keys() - trainer.parts.keys():
            raise TrainingError("user_code", f"parts: the trainer has {unknown('part', name, trainer.parts)}")
        check_groups(spec, trainer.parts)
        self.modules = nn.ModuleList(part.module for part in trainer.parts.values())
        self.modules.extend(each for each in trainer.state.values() if isinstance(each, nn.Module))
        if spec.shard_weights and len(trainer.parts) > 1:
            fault = f"needs a trainer of one part, and this has {len(trainer.parts)}; use shard_optimizer"
            raise TrainingError("user_code", f"shard_weights: {fault}")
        self.sharded, self._own_code = None, own_code
        if spec.shard_weights and group.size > 1:
            self.sharded = self._shard()
        else:
            self.modules.to(group.device)
            self._broadcast(self.modules.parameters())  # the same seed may give other bits on another processor
        self.modules.train()
        for source in filter(None, (splits.train, splits.validation, splits.test)):
            source.to(group.device)

        rules = {name: spec.part(name) for name in trainer.parts}
        shard_over = group if spec.shard_optimizer or self.sharded else None
        strides = self.sharded.strides if self.sharded else None
        self.optimizers = {
            name: PartOptimizer(name, part, rules[name], shard_over, strides) for name, part in trainer.parts.items()
        }
        self._averages = {
            name: WeightEMA(self.optimizers[name].parameters, each.ema_decay)
            for name, each in rules.items()
            if each.ema_decay
        }
        self.accumulator = MetricAccumulator(rules, spec.max_skips)
        buffers = RunningBuffers(self.modules, group, own_code)
        self.run = run = Run(
            spec, group, seeder, splits.train, self.optimizers, self.accumulator, flags, reporter, buffers, self.sharded
        )
        self.steps_per_epoch = trainer.steps_per_epoch(run)
        run.total_steps = spec.total_steps(self.steps_per_epoch)
        self.compiling = choose(spec, trainer, self.modules, run, group, own_code, kernels.has_stored)
        if self.compiling.scope == "networks":
            compile_networks(self.modules, spec.deterministic)
        elif self.compiling.scope == "step":
            tell = partial(run.event, "compile")
            run.compiled = CompiledSteps(trainer, self.modules, self.optimizers, kernels, tell, self._busy, own_code)
        self.schedules = {
            name: Schedule(rules[name].schedule or spec.schedule, self.steps_per_epoch, run.total_steps, each.blank)
            for name, each in self.optimizers.items()
        }

    def _shard(self) -> "ShardedWeights":
        from paceline_trainers.engine.distributed.weights import ShardedWeights  # FSDP2 takes a second to import

        gc.collect()  # FSDP2's hooks make cycles, which would keep a survey's throwaway model on the device
        self._broadcast(each for each in self.modules.parameters() if not isinstance(each, Deferred))
        self.modules[1:].to(self._group.device)
        return ShardedWeights(self.modules[0], self._group, self._own_code)

    def gathered(self) -> AbstractContextManager[None]:
        """Every rank enters this around the trainer's code, if that may call the model outside `run`'s methods."""
        return self.sharded.gathered() if self.sharded else nullcontext()

    @property
    def rates(self) -> dict[str, dict[str, float]]:
        return {name: each.rates for name, each in self.optimizers.items()}

    def describe_parameters(self) -> str:
        trained = sum(each.numel() for optimizer in self.optimizers.values() for each in optimizer.parameters)
        total = sum(each.numel() for part in self.trainer.parts.values() for each in part.module.parameters())
        frozen = f", and {total - trained:,} are frozen" if total != trained else ""
        return f"{trained:,} parameters train{frozen}."

    def step(self, peaks: Mapping[str, float] | None = None) -> None:
        """Take one step. With `peaks`, no schedule applies: a part has the rate given there, or else its peak rate."""
        run = self.run
        for name, optimizer in self.optimizers.items():
            optimizer.set(self.schedules[name].at(run.step) if peaks is None else optimizer.at_peak(peaks.get(name)))
        run.enter("step", run.step)
        rows_seen = run.rows_seen
        with self.gathered() if self._own_code else nullcontext():
            self.trainer.step(run)
        if run.rows_seen == rows_seen:
            run.share_flags()
        for average in self._averages.values():
            average.update(run.step)
        # On a CPU there is no queue of kernels to keep full, and a slow step should not delay a stop.
        self.accumulator.catch_up(before_step=run.step if run.device.type == "cuda" else math.inf)
        run.step += 1
        self._has_stepped = True

    def _busy(self, is_busy: bool) -> None:
        if not self._has_stepped:
            self._reporter.compiling(is_busy)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Swap in the EMA weights, which are the ones that are scored and delivered."""
        self._swap_ema()
        try:
            yield
        finally:
            self._swap_ema()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._broadcast(self.modules.buffers())
        self.modules.eval()
        yield
        self.modules.train()

    def score(self, prefix: str, rows: Rows) -> tuple[dict[str, float], Batch]:
        """The trainer's scores for these rows, and the outputs of `evaluate` that they came from."""
        self.run.enter("validation")  # the same seed each time
        with self.gathered():
            outputs = self.run.map(self.trainer.evaluate, rows)
            if prefix == "val":
                self.trainer.fit_to_validation(outputs)
            scores = self.trainer.score(outputs)
        return self._from_rank_zero(prefix, scores), outputs

    def review(self, prefix: str, source: Source) -> tuple[dict[str, float], Mapping[str, Figure]]:
        self.run.enter("review")
        with self.gathered():
            scores, figures = self.trainer.review(self.run, source)
        return self._from_rank_zero(prefix, scores) if scores else {}, figures

    def end_epoch(self) -> Mapping[str, float]:
        with self.gathered():
            return self.trainer.end_epoch(self.run) or {}

    def _from_rank_zero(self, prefix: str, scores: Mapping[str, float]) -> dict[str, float]:
        # Rank 0's arithmetic decides, as another processor may round a mean differently.
        shared = torch.tensor(list(scores.values()), dtype=torch.float64, device=self._group.device)
        self._group.broadcast(shared)
        return {f"{prefix}/{name}": value for name, value in zip(scores, shared.tolist(), strict=True)}

    def state_dict(self) -> dict[str, Any]:
        """Everything except the networks' weights. Save both within `averaged`."""
        saved: dict[str, Any] = {
            kind: {name: each.state_dict() for name, each in held.items()} for kind, held in self._stateful().items()
        }
        saved["norms_by_rows"] = {name: each.norm_by_rows for name, each in self.optimizers.items()}
        return {"step": self.run.step, "draws": self.run.draws, "accumulator": self.accumulator.state_dict(), **saved}

    def send_shards(self) -> None:
        """What the other ranks do while rank 0 calls `state_dict`."""
        for shards in filter(None, (each.shards for each in self.optimizers.values())):
            shards.state_dict()

    def restore(self, folder: Path, state: Mapping[str, Any]) -> None:
        checkpoints.load_weights(self.trainer.parts, folder)
        self.run.step, self.run.draws = state["step"], state["draws"]
        self.accumulator.load_state_dict(state["accumulator"])
        for kind, held in self._stateful().items():
            for name, each in held.items():
                each.load_state_dict(state[kind][name])
        for name, optimizer in self.optimizers.items():  # a job that began under release 0.3.0 or before keeps its bits
            optimizer.norm_by_rows = state.get("norms_by_rows", {}).get(name, False)
        self._swap_ema()

    def _stateful(self) -> dict[str, Mapping[str, Stateful]]:
        return {"optimizers": self.optimizers, "averages": self._averages, "trainer": self.trainer.state}

    def _swap_ema(self) -> None:
        for average in self._averages.values():
            average.swap()

    def _broadcast(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self._group.size > 1 else ():
            dense = tensor.detach().to(self._group.device).contiguous()
            self._group.broadcast(dense)
            tensor.detach().copy_(dense)
