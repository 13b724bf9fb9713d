"""The engine's services to a trainer: batches, updates, and work without gradients.

A batch is cut into chunks (micro-batches) of `chunk_size` whatever the number of ranks, and the chunks are dealt to the
ranks. Each chunk has its own seed. They are added in one fixed order, so the number of ranks changes no bit.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from paceline.spec import TrainingSpec
from paceline_trainers.engine.batches import (
    Batch,
    CompactSource,
    Drawing,
    OrderedSource,
    OwnSampler,
    Rows,
    Source,
    TensorSource,
)
from paceline_trainers.engine.buffers import RunningBuffers
from paceline_trainers.engine.compile.compiled_steps import CompiledSteps
from paceline_trainers.engine.distributed.gradients import GradientBuffer
from paceline_trainers.engine.distributed.group import Group
from paceline_trainers.engine.distributed.sliced_gradients import SlicedGradients
from paceline_trainers.engine.distributed.summation import share_of
from paceline_trainers.engine.errors import TrainingError
from paceline_trainers.engine.joint import Embed, GradientCache
from paceline_trainers.engine.lookahead import Lookahead
from paceline_trainers.engine.optim.optimizers import PartOptimizer
from paceline_trainers.engine.parts import Gate, Losses, Objective
from paceline_trainers.engine.randomness import BatchSampler, Seeder, derive_seed
from paceline_trainers.engine.reporting.metrics import FLAGS, MetricAccumulator
from paceline_trainers.engine.reporting.reporter import Reporter
from paceline_trainers.engine.update import GradientAccumulator

if TYPE_CHECKING:
    from paceline_trainers.engine.distributed.weights import ShardedWeights


class Run:
    """What `Trainer.step` is given. Every rank must make the same calls, in the same order."""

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
        buffers: RunningBuffers,
        sharded: "ShardedWeights | None" = None,
    ) -> None:
        self.step = 0
        """The number of steps that are complete."""
        self.total_steps = 0
        """The number of steps that the job is to take."""
        self.draws = 0
        """The number of batches that `draw` has given, over all attempts."""
        self.rows_seen = 0
        """The number of rows that all ranks have trained on in this attempt."""
        self.tokens_seen = 0
        """The same for tokens. A trainer of text adds to it, and the job's progress then has tokens a second."""
        self.device = group.device
        """This rank's device."""
        self.batch_size = spec.batch_size
        """The number of rows in a batch, over all ranks."""
        self.chunk_size = spec.rows_a_chunk
        """The number of rows that a rank works on at once."""
        self.seed = spec.seed
        """The job's seed."""
        self.source = source
        """The training rows, or None if the trainer makes its own batches."""
        self.alive = reporter.alive
        """Call this now and then during long work of your own, so that it is not taken for a hang."""
        self.compiled: CompiledSteps | None = None
        """The engine sets this if the step is compiled."""
        self._spec, self._group, self._reporter, self._flags = spec, group, reporter, flags
        self._sharded = sharded
        self._optimizers, self._accumulator, self._seeder = optimizers, accumulator, seeder
        self._sampler: OwnSampler | BatchSampler = (
            source.sampler(Drawing(spec.seed, spec.batch_size, self._own_chunks, self._expected_draws))
            if isinstance(source, OrderedSource)
            else BatchSampler(spec.seed, len(source) if source else 0, spec.batch_size)
        )
        self._lookahead = Lookahead(self._sampler.batch)
        self._compact = source if isinstance(source, CompactSource) else None
        self._drawn: Rows | None = None
        self._buffers: dict[tuple[str, ...], GradientBuffer | SlicedGradients] = {}
        self._running = buffers or None
        self._place: tuple[int | str, ...] = ()
        self._calls = 0
        self._constants = torch.tensor([0.0, 1.0], device=self.device).unbind()

    @property
    def batches_per_pass(self) -> int:
        """The number of batches in one pass over the training rows. The last may be short."""
        return self._sampler.batches_per_pass

    def enter(self, *place: int | str) -> None:
        """Seed all randomness from here on by `place`, such as ("step", 7). The loop calls this before each step."""
        self._place, self._calls = place, 0
        self._seeder.seed(*place)

    def draw(self) -> Rows:
        """Return the next batch of training rows. They are loaded later, a chunk at a time."""
        if self.source is None:
            raise TrainingError("user_code", "draw() needs training data")
        self.draws += 1
        self._drawn = rows = Rows(self.source, self._sampler.batch(self.draws - 1))
        if isinstance(self._compact, TensorSource) and self._compact.is_far:
            following, size = self._sampler.batch(self.draws), self.chunk_size
            self._compact.expect([following[start : start + size] for start in self._starts(len(following))])
        return rows

    def making_data(self) -> AbstractContextManager[None]:
        """Count the time within this context as spent on data, in the job's profile."""
        return self._group.stopwatch.timing("data")

    def update(self, objective: Objective, batch: Batch | Rows, gate: Gate | None = None) -> dict[str, Tensor]:
        """Step each part that `objective` gives a loss for, on the gradient of the whole batch.

        Returns the whole batch's losses and metrics, which the next update overwrites. `gate` can hold a part still.
        """
        rows, sharded = batch.rows, self._sharded
        gradients = GradientAccumulator(rows, math.ceil(rows / self.chunk_size), self._buffer_for, self._constants)
        if sharded:
            with sharded.training():
                self._add_rounds(gradients, objective, batch)
        else:
            self._add_chunks(gradients, objective, batch)
        reduced = gradients.all_reduce(self._flags())
        if self._running is not None:  # only now, as the ranks may have sent unequal numbers of buckets before
            self._running.after_batch()
        with sharded.changing() if sharded else nullcontext():
            self._accumulator.add(gradients.step_optimizers(self.step, reduced, gate))
        self.rows_seen += rows
        return reduced

    def _add_chunks(self, gradients: GradientAccumulator, objective: Objective, batch: Batch | Rows) -> None:
        rows = batch.rows
        size, compiled = self.chunk_size, self.compiled if rows >= self.batch_size else None
        encodes = bool(compiled) and isinstance(batch, Rows) and batch.source is self._compact
        pieces = self._encoded_pieces if encodes else self._pieces
        for start, chunk, mine in self._chunks(batch, encodes):
            index = start // size if mine else None
            # A short batch or chunk runs eagerly, which costs less than compiling for its shape.
            is_whole = index is not None and (start + size <= rows or not start)
            denominator = gradients.plain_denominator(index)
            if compiled and is_whole and (sums := compiled.run(pieces, objective, chunk, rows, denominator)):
                gradients.add_compiled_chunk(*sums, start // size)
            else:
                gradients.add_chunk(pieces(objective, chunk), index, chunk.rows, start in self._starts(rows)[-1:])

    def _add_rounds(self, gradients: GradientAccumulator, objective: Objective, batch: Batch | Rows) -> None:
        """With sharded weights, every rank runs a chunk in every round."""
        rounds = math.ceil(batch.rows / (self.chunk_size * self._group.size))
        for number, (_, chunk, _) in enumerate(self._chunks(batch, least=rounds)):
            index = number * self._group.size + self._group.rank
            gradients.add_chunk(self._pieces(objective, chunk), index, chunk.rows, False)

    def update_jointly(self, embed: Embed, objective: Callable[[Batch], Losses], batch: Batch | Rows) -> None:
        """Like `update`, for a loss that ties rows together. Only one chunk's graph is held at a time.

        `embed` gives tensors for each row of a chunk. `objective` gets those of the whole batch, alike on every rank.
        """
        calls = self._calls
        kept: list[Mapping[str, Tensor]] = []

        # A rank's only chunk keeps its graph, and needs no second pass.
        keeps = len(self._starts(batch.rows)) <= 1 and not (self._running or self._sharded)
        before = self._running and self._running.copy()

        def first_pass(chunk: Batch) -> Mapping[str, Tensor]:
            with torch.enable_grad():  # either way, as torch may choose other kernels without
                outputs = embed(chunk)
            kept.extend([outputs] if keeps else [])
            return {name: each.detach() for name, each in outputs.items()}

        whole = self.map(first_pass, batch)
        if self._running and before:  # a chunk counts once, although the network sees it twice
            self._running.restore(before)
        with self._sharded.joint() if self._sharded else nullcontext():
            cache = GradientCache(objective, whole, self._optimizers)

        def replay(chunk: Batch) -> Losses:
            start = int(chunk.numbers[0])
            if kept:
                return cache.losses_of(kept[0], start)
            with torch.autocast(self.device.type, enabled=False):  # the rows must be those of the first pass
                rows = self._load(batch, start)
            return cache.losses_of(embed(rows), start)

        self._calls = calls  # each chunk gets the same seed again
        self.update(replay, Batch(numbers=torch.arange(batch.rows)))

    @torch.no_grad()
    def map(self, function: Callable[[Batch], Mapping[str, Tensor]], batch: Batch | Rows) -> Batch:
        """Apply `function` to each chunk, without gradients. Every rank gets the outputs for every row."""
        whole = Batch()
        with self._sharded.gathered() if self._sharded else nullcontext():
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
        if self._running is not None:
            self._running.after_batch()
        return whole

    def deal(self, count: int) -> range:
        """Return this rank's share of `count` pieces of work, such as environments. Lower ranks get any extra."""
        return share_of(self._group.rank, self._group.size, count)

    def pool(self, results: Tensor) -> Tensor:
        """All-reduce the results of `deal`, and return them on the CPU. Each rank gives zeros for the others' work."""
        if self._sharded:
            self._sharded.settle()
        if self._group.size > 1:
            self._group.sum(results := results.to(self.device))
        self._calls += 1
        self._seeder.seed(*self._place, self._calls)
        return results.cpu()

    def event(self, kind: str, message: str) -> None:
        """Add a message to the job's events. Every rank must give the same one."""
        self._reporter.event(kind, message, self.step)

    def share_flags(self) -> None:
        """Share the stop and save flags between ranks. The engine calls this after a step that made no update."""
        raised = self.pool(torch.tensor(self._flags(), dtype=torch.float32)).tolist()
        self._accumulator.flags.update(flag for flag, count in zip(FLAGS, raised, strict=True) if count)
        self.alive()

    def _chunks(self, batch: Batch | Rows, compact: bool = False, least: int = 1) -> Iterator[tuple[int, Batch, bool]]:
        """This rank's chunks, each with its first row and whether it counts. Each is seeded as it is loaded.

        A rank that is dealt none goes through the first, only to learn the names and shapes of the results. One
        that is dealt fewer than `least` repeats its last.
        """
        if not batch.rows:
            raise TrainingError("user_code", "a batch needs at least one row")
        self._calls += 1
        size, mine = self.chunk_size, self._starts(batch.rows)
        starts, chunk = mine or range(1), Batch()
        for number in range(max(len(starts), least)):
            start = starts[min(number, len(starts) - 1)]
            if self._running is not None:
                self._running.before_chunk(number)
            self._seeder.seed(*self._place, self._calls, start // size)
            chunk = self._load(batch, start, compact) if number < len(starts) else chunk
            yield start, chunk, number < len(mine)
            self.alive()
        self._seeder.seed(*self._place, self._calls)  # what the trainer draws next is alike on all ranks

    def _load(self, batch: Batch | Rows, start: int, compact: bool = False) -> Batch:
        began = time.perf_counter()
        if isinstance(batch, Rows) and (prefetcher := getattr(batch.source, "prefetcher", None)):
            prefetcher.expect(self._coming(batch, start))
        stop = start + self.chunk_size
        chunk = batch.chunk(start, stop, compact) if isinstance(batch, Rows) else batch.chunk(start, stop)
        self._group.stopwatch.add("data", began)
        return chunk

    def _coming(self, batch: Rows, first: int) -> Iterator[tuple[int, Tensor]]:
        """The seeds and rows of this rank's chunks, from the one at the row `first` on."""
        size, batches = self.chunk_size, [((*self._place, self._calls), batch.indices)]
        later = self._lookahead.following(self.step, self.draws - 1, self._calls) if batch is self._drawn else ()
        for place, indices in itertools.chain(batches, later):
            starts = self._starts(len(indices)) or range(1)
            for start in starts[starts.index(first) :] if indices is batch.indices else starts:
                yield derive_seed(self.seed, *place, start // size), indices[start : start + size]

    def _own_chunks(self, indices: Tensor) -> list[Tensor]:
        return [indices[start : start + self.chunk_size] for start in self._starts(len(indices)) or [0]]

    def _expected_draws(self) -> int:
        return self.total_steps * math.ceil(self.draws / (self.step + 1))

    def _starts(self, rows: int) -> range:
        """The first row of each of this rank's chunks."""
        size = self.chunk_size
        if self._sharded:
            return range(self._group.rank * size, rows, self._group.size * size)
        chunks = self.deal(math.ceil(rows / size))
        return range(chunks.start * size, chunks.stop * size, size)

    def _precision(self) -> AbstractContextManager[object]:
        if self._spec.precision == "bf16":
            # A weight that was first cast under no_grad would stay in the cache, and then get no gradient.
            return torch.autocast(self.device.type, dtype=torch.bfloat16, cache_enabled=False)
        return nullcontext()

    def _pieces(self, objective: Objective, chunk: Batch) -> Iterator[tuple[Losses, bool]]:
        """Each of the objective's Losses, and whether it is the only one. Autocast covers no backward pass."""
        with self._precision():
            result = self._sharded.forward(objective, chunk) if self._sharded else objective(chunk)
        if isinstance(result, Losses):
            yield result, True
            return
        while True:
            with self._precision():
                piece = self._sharded.forward(next, result, None) if self._sharded else next(result, None)
            if piece is None:
                return
            yield piece, False

    def _encoded_pieces(self, objective: Objective, chunk: Batch) -> Iterator[tuple[Losses, bool]]:
        assert self._compact
        return self._pieces(objective, self._compact.encode(chunk))

    def _buffer_for(self, names: tuple[str, ...]) -> GradientBuffer | SlicedGradients:
        if names not in self._buffers:
            if not names or not set(names) <= set(self._optimizers):
                raise TrainingError("user_code", f"losses for {names}, but the parts are {tuple(self._optimizers)}")
            parts, sharded = [self._optimizers[name] for name in names], self._sharded
            self._buffers[names] = (
                SlicedGradients(parts[0], sharded, self._group) if sharded else GradientBuffer(parts, self._group)
            )
        return self._buffers[names]
