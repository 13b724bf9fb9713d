"""What to try when a training job runs out of memory. That depends on what fills the memory."""

import math
from dataclasses import dataclass

from paceline.spec.training.pretrained import PretrainedSpec


@dataclass(frozen=True)
class Footprint:
    """A rank's model and its share of the device's memory, in bytes."""

    weights: int
    trained: int
    capacity: int


@dataclass(frozen=True)
class MemoryUse:
    """The settings that decide it. A number that is left to the data is 0."""

    batch_size: int
    chunk_size: int
    devices: int
    kind: str
    precision: str
    max_tokens: int
    moments: int
    """The numbers that the optimizer keeps for each weight."""
    is_fused: bool
    """Whether the job's optimizers can be sharded."""
    could_shard_weights: bool
    shard_optimizer: bool
    shard_weights: bool
    has_ema: bool
    has_frozen_groups: bool
    network: PretrainedSpec | None

    def advice(self, footprint: Footprint | None) -> str:
        """The likeliest remedy comes first. Without `footprint`, the settings alone tell which that is."""
        if footprint and footprint.weights > footprint.capacity * 3 / 4:
            remedies = _any_of([*self._sharding(), "a smaller model"])
            return f"its weights alone take {_share(footprint.weights, footprint)}, so use {remedies}"
        if footprint and (state := self._state_bytes(footprint)) > footprint.capacity / 2:
            size = f"its weights, gradients and optimizer take about {_share(state, footprint)}"
            resume = f"{self._larger_chunks()}, or " if self.gradient_copies(self.chunk_size) > 1 else ""
            return f"{size}, so {resume}submit it with {_any_of(self._for_state())}"
        others = _any_of([*self._for_activations(), *self._for_state()])
        if self.chunk_size == 1:
            return f"its chunk_size is 1 already, so submit it with {others}"
        if footprint:
            adds_copy = self.gradient_copies(math.ceil(self.chunk_size / 2)) > self.gradient_copies(self.chunk_size)
            may_backfire = adds_copy and state > footprint.capacity / 4
        else:
            may_backfire = bool(self.network and not self.network.keeps_base)
        if may_backfire:
            cost = "takes less for activations, but can add copies of the whole gradient"
            return f"submit it with {others}. A chunk_size below {self.chunk_size} {cost}"
        return f"resume with a chunk_size below {self.chunk_size}, or submit it with {others}"

    def gradient_copies(self, chunk_size: int) -> int:
        """The copies that a rank holds while it adds up its chunks."""
        chunks = math.ceil(math.ceil(self.batch_size / chunk_size) / self.devices)
        return max(1, (chunks - 1).bit_length())

    def _state_bytes(self, footprint: Footprint) -> int:
        copies = self.moments + self.gradient_copies(self.chunk_size) + self.has_ema
        return footprint.weights + copies * footprint.trained

    def _larger_chunks(self) -> str:
        held = f"{self.gradient_copies(self.chunk_size)} copies of the gradient"
        return f"resume with a chunk_size above {self.chunk_size}, which holds fewer than its {held}"

    def _for_state(self) -> list[str]:
        is_whole = self.is_fused and not (self.shard_optimizer or self.shard_weights)
        remedies = {
            "shard_optimizer": is_whole and self.devices > 1 and not (self.network and self.network.keeps_base),
            "LoRA (trainer.network.lora)": self.network and not self.network.keeps_base,
            "no ema_decay": self.has_ema,
            "a smaller model": True,
        }
        return [*self._sharding(), *(remedy for remedy, applies in remedies.items() if applies)]

    def _sharding(self) -> list[str]:
        if self.shard_weights:
            return ["more devices"]
        return ["shard_weights" + " on several devices" * (self.devices == 1)] * self.could_shard_weights

    def _for_activations(self) -> list[str]:
        could_recompute = self.network and not (self.network.gradient_checkpointing or self.network.frozen)
        return ["gradient checkpointing (trainer.network.gradient_checkpointing)"] if could_recompute else []


def _share(size: int, footprint: Footprint) -> str:
    return f"{size / 1e9:,.1f} GB of the {footprint.capacity / 1e9:,.1f} GB that it has"


def _any_of(remedies: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(remedies[:-1]), remedies[-1]]))
