"""Makes buffers that a forward pass changes, such as BatchNorm's statistics, follow a batch's first chunk alone.

Every chunk starts from the buffers as they were before the batch. So what it computes does not depend on which chunks
its rank has seen before.
"""

import torch
from torch import Tensor, nn

from paceline_trainers.engine.distributed.group import Group


class RunningBuffers:
    def __init__(self, modules: nn.Module, group: Group, own_code: bool) -> None:
        """Without own code, only normalisation changes a buffer. A module that sets `holds_data` is left alone."""
        self._group = group
        self._places = [
            (module, name)
            for module in modules.modules()
            if getattr(module, "track_running_stats", False) or (own_code and not getattr(module, "holds_data", False))
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]
        self._before: list[Tensor] = []
        self._after_first: list[Tensor] = []

    def __bool__(self) -> bool:
        return bool(self._places)

    def _live(self) -> list[Tensor]:
        return [getattr(module, name).detach() for module, name in self._places]

    def copy(self) -> list[Tensor]:
        return [each.clone() for each in self._live()]

    def restore(self, values: list[Tensor]) -> None:
        torch._foreach_copy_(self._live(), values)

    def before_chunk(self, number: int) -> None:
        """`number` counts this rank's chunks. Rank 0 has the batch's first."""
        if number == 0:
            self._before = self.copy()
            return
        if number == 1 and self._group.rank == 0:
            self._after_first = self.copy()
        self.restore(self._before)

    def after_batch(self) -> None:
        if self._after_first:
            self.restore(self._after_first)
        self._before, self._after_first = [], []
        if self._group.size > 1:  # as bytes, so that one broadcast carries all types
            live = self._live()
            self._group.broadcast(packed := torch.cat([each.reshape(-1).view(torch.uint8) for each in live]))
            for each, piece in zip(live, packed.split([each.nbytes for each in live]), strict=True):
                each.copy_(piece.clone().view(each.dtype).view(each.shape))
