"""A trainer's parts, and the losses that train them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from paceline_trainers.engine.batches import Batch


@dataclass(frozen=True)
class Part:
    """Modules that one optimizer owns. The spec sets its optimizer, schedule and clipping by its name."""

    module: nn.Module
    omitted: frozenset[str] = frozenset()
    """Keys of its `state_dict` that checkpoints leave out, as building the trainer gives them their values again."""


def plain_key(key: str) -> str:
    """A weight's name without the prefix that torch.compile adds."""
    return key.replace("_orig_mod.", "")


class Losses:
    """One chunk's loss for each part, by the part's name, and its `metrics`. All are means over the chunk's rows.

    If the losses are means over something else, such as tokens, `denominator` is how many the chunk has.
    """

    def __init__(
        self, *, metrics: Mapping[str, Tensor] | None = None, denominator: Tensor | None = None, **parts: Tensor
    ) -> None:
        self.parts = parts
        self.metrics = metrics or {}
        self.denominator = denominator


Objective = Callable[[Batch], Losses | Iterator[Losses]]
"""Maps a chunk to its losses. If it yields several, they are added, and each graph is freed before the next is made."""

Gate = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]
"""Maps the whole batch's losses and metrics to a boolean for some of the parts. False skips that part's step."""
