"""The memory that each device takes to fine-tune a transformer, and the cheapest change that makes it fit."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from paceline.formats.architecture import Architecture
from paceline.spec.training import chunks
from paceline.spec.training.memory import MemoryUse
from paceline.spec.training.pretrained import ALL_LINEAR, LoraSpec

RUNTIME_BYTES = {"cpu": 600_000_000, "cuda": 800_000_000}
"""Python, torch and transformers; or CUDA's context and its libraries' workspaces."""
NCCL_BYTES = 700_000_000
ALLOCATOR = {"cpu": 1.3, "cuda": 1.1}
"""Activations come and go, which leaves gaps between them."""
SAFE_SHARE = 0.9
"""Of a device's memory, for a change that is recommended."""


class Estimate(NamedTuple):
    """Bytes on the fullest device, at the peak of a step."""

    weights: int
    gradients: int
    optimizer: int
    """With the moving average and, on a CPU, the copy from which a checkpoint is written."""
    activations: int
    """With what is cast, gathered or sent during a step."""
    runtime: int

    @property
    def total(self) -> int:
        return sum(self)


def settled(use: MemoryUse, model: Architecture, accelerator: str) -> MemoryUse:
    """With what the first attempt would decide for a large dataset whose rows all have the greatest length."""
    tokens = use.max_tokens or chunks.USUAL_MAX_TOKENS[use.kind]
    tokens = min(tokens, model.most_tokens or tokens) if model.vocabulary else model.most_tokens
    batch = use.batch_size or chunks.usual_batch(use.kind, chunks.MANY_ROWS)
    if model.vocabulary:
        chunk = chunks.chunk_of_texts(batch, use.devices, accelerator, tokens, tokens)
    else:
        chunk = chunks.chunk_of_images(batch, use.devices, accelerator)
    precision = use.precision if use.precision != "auto" else "bf16" if accelerator == "cuda" else "fp32"
    chunk = min(batch, use.chunk_size or chunk)
    return replace(use, batch_size=batch, chunk_size=chunk, max_tokens=tokens, precision=precision)


def estimate(use: MemoryUse, model: Architecture, accelerator: str, ranks: int | None = None) -> Estimate:
    """`ranks` are those that an elastic job has, if they are fewer than its `devices`."""
    use = replace(settled(use, model, accelerator), devices=ranks or use.devices)
    return _Rank(use, model, accelerator).estimate()


def least_bytes(use: MemoryUse, model: Architecture, accelerator: str, ranks: int) -> int:
    """What it takes however short and few its rows are. Which weights a frozen group matches is not known."""
    rank = _Rank(replace(settled(use, model, accelerator), devices=ranks), model, accelerator)
    return int(rank.weights if use.has_frozen_groups else rank.weights + rank.gradient + rank.optimizer)


class _Rank:
    def __init__(self, use: MemoryUse, model: Architecture, accelerator: str) -> None:
        assert use.network
        self.use, self.model, self.network, self.accelerator = use, model, use.network, accelerator
        self.on_gpu, self.writes = accelerator == "cuda", use.kind == "language_model"
        self.is_full, self.is_half = not use.network.keeps_base, use.precision == "bf16"
        self.computed = 2 if self.is_half else 4
        self.stored = 4 if self.is_full else self.computed
        """These two are the bytes of one number."""
        self.slices = use.devices if use.shard_weights else 1
        self.embeddings = model.embedding_parameters(self.writes)
        self.trained_in_block = model.block_parameters if self.is_full else self._adapters()
        trained = 4 * (model.layers * self.trained_in_block + self.embeddings * self.is_full)
        self.weights = (self.stored * model.parameters(self.writes) + trained * (not self.is_full)) / self.slices
        self.gradient = trained / self.slices
        moments = use.moments * trained / (use.devices if use.shard_optimizer else self.slices)
        self.optimizer = moments + use.has_ema * self.gradient

    def _adapters(self) -> int:
        model, lora = self.model, self.network.lora
        if not lora:
            return 0
        attention = 4 * model.width + 2 * model.queries + 2 * model.keys
        feed_forward = (2 + model.is_gated) * (model.width * max(1, model.experts) + model.all_inner)
        return int(lora.rank * (attention + feed_forward) * self._adapted_share)

    @property
    def _adapted_share(self) -> float:
        """Of a block's linear layers."""
        lora = self.network.lora
        return min(1, len(lora.modules) / 7) if lora and lora.modules != [ALL_LINEAR] else 1

    def estimate(self) -> Estimate:
        use = self.use
        checkpoint = 0 if self.on_gpu else (1 + use.moments + use.has_ema) * self.gradient
        runtime = RUNTIME_BYTES[self.accelerator] + NCCL_BYTES * (self.on_gpu and use.devices > 1)
        passing = ALLOCATOR[self.accelerator] * self._activations() + self._gathered()
        parts = self.weights, self._gradient_copies() * self.gradient, self.optimizer + checkpoint, passing, runtime
        return Estimate(*map(int, parts))

    def _gradient_copies(self) -> int:
        use = self.use
        count = math.ceil(use.batch_size / use.chunk_size)
        if self.slices > 1:
            return max(1, *(first.bit_count() for first in range(0, count, use.devices)[-256:]))
        # On a CPU the embeddings' gradient is sparse, and is not added in place.
        apart = self.is_full and not self.on_gpu and self.model.vocabulary and count > use.devices
        is_exchanged = use.devices > 1 and (count.bit_count() > 1 or min(count, use.devices) > 2)
        return use.gradient_copies(use.chunk_size) + bool(apart) + is_exchanged

    def _gathered(self) -> float:
        """FSDP holds the embeddings whole through a step, and three blocks at a time."""
        if self.slices == 1:
            return 0
        blocks = 3 * (self.stored * self.model.block_parameters + 4 * self.trained_in_block)
        return blocks + self.embeddings * (self.stored + 4 * self.is_full)

    def _activations(self) -> float:
        model, tokens = self.model, self.use.chunk_size * self.use.max_tokens
        keeps_casts = self.is_half and self.is_full and self.slices == 1  # a sharded weight is cast to bf16 again
        block = tokens * self._kept_for_a_token() + 2 * model.block_parameters * keeps_casts
        if self.network.frozen:
            return block
        kept, passing = model.layers * block, block / 2
        if self.network.gradient_checkpointing:
            kept, passing = model.layers * tokens * model.width * self.stored, 1.5 * block
        # On a GPU, a step ends with the embeddings' gradient, and that of an output layer that is tied to them.
        at_the_end = 4 * model.vocabulary * model.width * self.is_full * (self.on_gpu + (self.writes and model.is_tied))
        return max(kept + max(passing, self._loss(tokens)), at_the_end)

    def _kept_for_a_token(self) -> float:
        """What one block saves for the backward pass."""
        model, size = self.model, self.computed
        norms = 2 * model.width * (4 + 4 * (self.is_full and model.is_gated))
        # Under autocast, each linear layer keeps a copy of its input.
        inputs = model.width * (2 * (4 + model.is_gated) if self.is_half else 8) + size * model.inner
        attention = size * 2 * (model.queries + model.keys)
        slow_gelu = 14 if self.on_gpu and self.is_half else 4 * size
        feed_forward = model.inner * (3 * size if model.is_gated else slow_gelu if model.has_slow_gelu else size)
        masks = 2 * model.width * (1 if self.on_gpu else size) * model.has_dropout
        return norms + inputs * self._adapted_share + attention + feed_forward + masks + self._scores()

    def _scores(self) -> int:
        """Attention keeps them only where torch has no fused kernel."""
        model = self.model
        if self.on_gpu:
            size = 4 * (not self.is_half and model.keys < model.queries)
        else:
            size = 12 * model.has_attention_dropout
        return size * model.heads * self.use.max_tokens

    def _loss(self, tokens: int) -> int:
        if not self.writes:
            return 0
        model = self.model
        logits = min(tokens * model.vocabulary, chunks.PIECE_LOGITS[self.accelerator])
        return 12 * logits + 8 * model.vocabulary * model.width * self.is_full


class Remedy(NamedTuple):
    changes: dict[str, int | bool]
    """By the paths of their fields."""
    estimate: Estimate

    @property
    def keeps_model(self) -> bool:
        return "trainer.network.lora" not in self.changes


def cheapest_remedy(
    use: MemoryUse, model: Architecture, accelerator: str, room: Callable[[int], float]
) -> Remedy | None:
    """`room(n)` is the memory of each of the largest n devices that the job could get, or 0.

    Changes that keep the model come first, and of those the ones on the fewest devices.
    """
    use = settled(use, model, accelerator)
    for with_lora in (False, True) if use.network and not use.network.keeps_base else (False,):
        for devices in itertools.takewhile(room, _counts(use.devices)):
            for after, changes in _variants(use, devices, with_lora):
                if (found := estimate(after, model, accelerator)).total <= SAFE_SHARE * room(devices):
                    return Remedy(changes, found)
    return None


def _counts(first: int) -> Iterator[int]:
    """Of devices: each number up to 8, and then whole machines."""
    yield first
    yield from (each for each in (*range(2, 8), *range(8, 64, 8), *(1 << n for n in range(6, 13))) if each > first)


def _variants(use: MemoryUse, devices: int, with_lora: bool) -> Iterator[tuple[MemoryUse, dict[str, int | bool]]]:
    """Another size of chunk costs least, sharding costs traffic, and checkpointing a third more work."""
    network = use.network
    assert network
    # Each device needs a chunk of the batch to work on.
    usual = min(use.chunk_size, share := math.ceil(use.batch_size / devices))
    # Larger chunks are fewer, and so may need fewer copies of the gradient.
    others = {share, *(1 << n for n in range(share.bit_length()))}
    sizes = sorted(others | {usual}, key=lambda size: (size > usual, abs(size - usual)))
    recomputing = [False] if network.gradient_checkpointing or network.frozen else [False, True]
    sharding = [False] if use.shard_weights or devices == 1 or not use.could_shard_weights else [False, True]
    for recomputes, shards, size in itertools.product(recomputing, sharding, sizes):
        changes: dict[str, int | bool] = {
            "trainer.network.lora": with_lora,
            "shard_weights": shards,
            "resources.devices": devices != use.devices and devices,
            "trainer.network.gradient_checkpointing": recomputes,
            "chunk_size": size != use.chunk_size and size,
        }
        update = {"gradient_checkpointing": True} if recomputes else {}
        tuned = network.model_copy(update=update | ({"lora": LoraSpec()} if with_lora else {}))
        after = replace(use, devices=devices, chunk_size=size, network=tuned, shard_weights=use.shard_weights or shards)
        yield after, {path: value for path, value in changes.items() if value}
