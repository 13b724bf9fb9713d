"""The engine's services to a trainer: batches, updates, and work without gradients.

A batch is cut into chunks of `chunk_size` whatever the number of ranks, and the chunks are dealt to the
ranks. Noise belongs to the chunk. So the result depends on the number of ranks only through rounding.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from paceline.spec import TrainingSpec
from paceline_trainers.engine.batches import Batch, Rows, Source, TensorSource
from paceline_trainers.engine.errors import TrainingError
from paceline_trainers.engine.gradients import SCALARS, GradientBuffer
from paceline_trainers.engine.group import Group
from paceline_trainers.engine.joint import Embed, GradientCache, buffers_restored
from paceline_trainers.engine.metrics import FLAGS, MetricAccumulator, UpdateResult
from paceline_trainers.engine.optimizers import PartOptimizer
from paceline_trainers.engine.randomness import BatchSampler, Seeder
from paceline_trainers.engine.reporter import Reporter
from paceline_trainers.engine.trainer import Gate, Losses, Objective


class Run:
    def __init__(
        self,
        spec: TrainingSpec,
        group: Group,
        seeder: Seeder,
        source: Source | None,
        optimizers: Mapping[str, PartOptimizer],
        accumulator: MetricAccumulator,
        flags: Callable[[], tuple[bool, ...]],
        reporter: Reporter,
    ) -> None:
        self.step = 0
        self.total_steps = 0
        self.draws = 0
        self.rows_seen = 0
        self.device = group.device
        self.batch_size = spec.batch_size
        self.seed = spec.seed
        self._spec = spec
        self._group = group
        self.source = source
        """The training rows."""
        self._optimizers = optimizers
        self._accumulator = accumulator
        self._flags = flags
        self.alive = reporter.alive
        """Call this now and then during long work of your own, so that it is not taken for a hang."""
        self._reporter = reporter
        self._seeder = seeder
        self._sampler = BatchSampler(spec.seed, len(source) if source else 0, spec.batch_size)
        self._buffers: dict[tuple[str, ...], GradientBuffer] = {}
        self._place: tuple[int | str, ...] = ()
        self._calls = 0
        self._constants = torch.tensor([0.0, 1.0], device=self.device).unbind()

    @property
    def batches_per_pass(self) -> int:
        return self._sampler.batches_per_pass

    def enter(self, *place: int | str) -> None:
        """Make the noise from here on a function of `place`. The loop calls this before each step."""
        self._place, self._calls = place, 0
        self._seeder.seed(*place)

    def draw(self) -> Rows:
        """The next batch of training rows."""
        if self.source is None:
            raise TrainingError("user_code", "draw() needs training data")
        self.draws += 1
        rows = Rows(self.source, self._sampler.batch(self.draws - 1))
        if isinstance(self.source, TensorSource) and self.source.is_far:
            following, size = self._sampler.batch(self.draws), self._spec.rows_a_chunk
            self.source.expect([following[start : start + size] for start in self._starts(len(following))])
        return rows

    def making_data(self) -> AbstractContextManager[None]:
        """Within this, the job's time counts as spent on data."""
        return self._group.stopwatch.timing("data")

    def update(self, objective: Objective, batch: Batch | Rows, gate: Gate | None = None) -> dict[str, Tensor]:
        """Step each part that `objective` gives a loss for, on the gradient of the whole batch.

        Returns the whole batch's losses and metrics, which the next update overwrites.
        """
        buffer: GradientBuffer | None = None
        zero, one = self._constants
        losses: dict[str, Tensor] = {}
        metrics: dict[str, Tensor] = {}
        denominator: Tensor | None = None
        rows = batch.rows
        starts = self._starts(rows)
        for start, chunk, mine in self._chunks(batch):
            share = chunk.rows / rows if mine else 0.0
            own: Tensor | None = None
            for piece, only in self._pieces(objective, chunk):
                if buffer is None:
                    buffer = self._buffer_for(tuple(piece.parts))
                    losses = {part.name: zero for part in buffer.parts}
                if only and mine and start == starts[-1]:
                    buffer.expect_last_pass()
                if piece.denominator is not None:
                    own = piece.denominator.detach().float() * (mine / rows)
                self._backward(buffer, piece, share if own is None else own, losses, mine)
                for name, value in piece.metrics.items():
                    metrics[name] = self._added(metrics.get(name, zero), value, share)
            if own is not None:
                denominator = own if denominator is None else denominator + own
        if buffer is None:
            raise TrainingError("user_code", "the objective gave no losses")

        metrics = dict(sorted(metrics.items()))
        flags = [one if flag else zero for flag in self._flags()]
        whole = denominator if denominator is not None else one if self._group.rank == 0 else zero
        scalars = self._reduce(buffer, [*flags, whole, *losses.values(), *metrics.values()])
        if denominator is not None:
            total = scalars[len(FLAGS)].clamp(min=1e-30)
            for summed in (*buffer.gradients, scalars[len(FLAGS) + 1 :][: len(losses)]):
                summed.div_(total)
        reduced = dict(zip([*losses, *metrics], scalars[len(FLAGS) + 1 :].unbind(), strict=True))

        wanted = gate(reduced) if gate else {}
        outcomes: list[Tensor] = []
        for part, gradient in zip(buffer.parts, buffer.gradients, strict=True):
            norm, sound = part.step(gradient, reduced[part.name], wanted.get(part.name))
            outcomes += [norm, sound if isinstance(sound, Tensor) else self._constants[sound]]
            outcomes.append(wanted.get(part.name, one))
        on_gpu = scalars.is_cuda
        values = torch.cat([scalars, torch.stack(outcomes)]) if on_gpu else [*scalars.tolist(), *map(float, outcomes)]
        rates = [part.rates for part in buffer.parts]
        self._accumulator.add(
            UpdateResult(self.step, rows, list(losses), rates, list(metrics), gate is not None, values)
        )
        self.rows_seen += rows
        return reduced

    def update_jointly(self, embed: Embed, objective: Callable[[Batch], Losses], batch: Batch | Rows) -> None:
        """Like `update`, for a loss that ties rows together. Only one chunk's graph is held at a time.

        `embed` gives tensors for each row of a chunk. `objective` gets those of the whole batch, alike on every rank.
        """
        size, calls = self._spec.rows_a_chunk, self._calls
        kept: list[Mapping[str, Tensor]] = []

        def keep(chunk: Batch) -> Mapping[str, Tensor]:
            with torch.enable_grad():
                kept.append(embed(chunk))
            return kept[0]

        if len(self._starts(batch.rows)) <= 1:
            whole = self.map(keep, batch)
        else:
            with buffers_restored(each.module for each in self._optimizers.values()):
                whole = self.map(embed, batch)
        cache = GradientCache(objective, whole, self._optimizers)

        def replay(chunk: Batch) -> Losses:
            start = int(chunk.numbers[0])
            if kept:
                return cache.losses_of(kept[0], start)
            with torch.autocast(self.device.type, enabled=False):  # the rows must be those of the first pass
                rows = batch.chunk(start, start + size)
            return cache.losses_of(embed(rows), start)

        self._calls = calls  # each chunk meets the same noise again
        self.update(replay, Batch(numbers=torch.arange(batch.rows)))

    @torch.no_grad()
    def map(self, function: Callable[[Batch], Mapping[str, Tensor]], batch: Batch | Rows) -> Batch:
        """Apply `function` to each chunk, without gradients. Every rank gets the outputs for every row."""
        whole = Batch()
        for start, chunk, mine in self._chunks(batch):
            with self._precision():
                outputs = function(chunk)
            for name, values in outputs.items():
                if values.shape[:1] != (chunk.rows,):
                    raise TrainingError("user_code", f'"{name}" must have an entry for each row of the chunk')
                if name not in whole:
                    whole[name] = values.new_zeros(batch.rows, *values.shape[1:])
                if mine:
                    whole[name][start : start + chunk.rows] = values
        for name in sorted(whole):
            self._group.sum(whole[name])  # exact: in each row, all ranks but one add zero
        return whole

    def deal(self, count: int) -> range:
        """This rank's share of so many pieces of work. The longer shares come first."""
        first, end = (math.ceil(each * count / self._group.size) for each in (self._group.rank, self._group.rank + 1))
        return range(first, end)

    def pool(self, results: Tensor) -> Tensor:
        """The results of all the work that was dealt, on the CPU. Each rank gives zeros for the others' shares."""
        if self._group.size > 1:
            self._group.sum(results := results.to(self.device))
        self._calls += 1
        self._seeder.seed(*self._place, self._calls)
        return results.cpu()

    def event(self, kind: str, message: str) -> None:
        """Tell the user something. Every rank must say the same."""
        self._reporter.event(kind, message, self.step)

    def share_flags(self) -> None:
        """For a step that has had no update for them to ride on. The train state calls this."""
        raised = self.pool(torch.tensor(self._flags(), dtype=torch.float32)).tolist()
        self._accumulator.flags.update(flag for flag, count in zip(FLAGS, raised, strict=True) if count)
        self.alive()

    def _chunks(self, batch: Batch | Rows) -> Iterator[tuple[int, Batch, bool]]:
        """This rank's chunks, each with its noise seeded and with whether it counts.

        A rank that is dealt none goes through the first, only to learn the names and shapes of the results.
        """
        if not batch.rows:
            raise TrainingError("user_code", "a batch needs at least one row")
        self._calls += 1
        size, mine = self._spec.rows_a_chunk, self._starts(batch.rows)
        for start in mine or [0]:
            self._seeder.seed(*self._place, self._calls, start // size)
            began = time.perf_counter()
            chunk = batch.chunk(start, start + size)
            self._group.stopwatch.add("data", began)
            yield start, chunk, bool(mine)
            self.alive()
        self._seeder.seed(*self._place, self._calls)  # what the trainer draws next is alike on all ranks

    def _starts(self, rows: int) -> range:
        """The first row of each of this rank's chunks."""
        size = self._spec.rows_a_chunk
        # Runs of chunks, the longer ones first. Two ranks then add up to three chunks in the order that one does.
        chunks = self.deal(math.ceil(rows / size))
        return range(chunks.start * size, chunks.stop * size, size)

    def _precision(self) -> AbstractContextManager[object]:
        if self._spec.precision == "bf16":
            # A weight that was first cast under no_grad would stay in the cache, and then get no gradient.
            return torch.autocast(self.device.type, dtype=torch.bfloat16, cache_enabled=False)
        return nullcontext()

    def _pieces(self, objective: Objective, chunk: Batch) -> Iterator[tuple[Losses, bool]]:
        """What the objective gives, and if that is all. Autocast covers its own work, and not the backward passes."""
        with self._precision():
            result = objective(chunk)
        if isinstance(result, Losses):
            yield result, True
            return
        while True:
            with self._precision():
                piece = next(result, None)
            if piece is None:
                return
            yield piece, False

    def _buffer_for(self, names: tuple[str, ...]) -> GradientBuffer:
        if names not in self._buffers:
            if not names or not set(names) <= set(self._optimizers):
                raise TrainingError("user_code", f"losses for {names}, but the parts are {tuple(self._optimizers)}")
            self._buffers[names] = GradientBuffer([self._optimizers[name] for name in names], self._group)
        self._buffers[names].begin()
        return self._buffers[names]

    def _backward(
        self, buffer: GradientBuffer, piece: Losses, weight: Tensor | float, totals: dict[str, Tensor], mine: bool
    ) -> None:
        """Send each loss back into its own part, and into no other."""
        for position, (name, loss) in enumerate(piece.parts.items(), start=1):
            if name not in totals:
                raise TrainingError("user_code", f'an objective\'s first losses must include "{name}"')
            if mine:
                if piece.denominator is not None:  # a mean over nothing is NaN, and must count as nothing
                    loss = torch.where(piece.denominator > 0, loss, 0.0)
                weighted = loss.float() if isinstance(weight, float) and weight == 1 else loss.float() * weight
                buffer.add(name, weighted, retain_graph=position < len(piece.parts))
                totals[name] = self._added(totals[name], weighted, 1.0)

    def _added(self, total: Tensor, value: Tensor, share: float) -> Tensor:
        """Most batches are one chunk, and need no arithmetic."""
        value = value.detach().float()
        return value if total is self._constants[0] and share == 1 else total.add(value, alpha=share)

    def _reduce(self, buffer: GradientBuffer, scalars: list[Tensor]) -> Tensor:
        if len(scalars) > SCALARS:
            raise TrainingError("user_code", f"an update may have {SCALARS - len(FLAGS) - 1} losses and metrics")
        slots: Tensor = buffer.scalars[: len(scalars)]
        torch.stack(scalars, out=slots)
        buffer.reduce()
        return slots
