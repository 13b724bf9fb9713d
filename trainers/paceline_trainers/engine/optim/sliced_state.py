"""With `shard_weights`, the optimizer steps this rank's rows of each weight, and has state only for those."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from paceline_trainers.engine.distributed.group import Group
from paceline_trainers.engine.distributed.slices import cut_like, local, own_part, own_rows
from paceline_trainers.engine.optim.norms import sliced_norm
from paceline_trainers.engine.optim.shards import ALIGNMENT, is_by_weight


class _Window:
    """The stretch of a whole weight's memory that this rank steps, as a flat `piece`.

    On a CPU, a fused optimizer rounds a tensor's last few numbers differently. So where the rows do not begin and end
    at a multiple of ALIGNMENT, they are stepped in a copy that does.
    """

    gradient: Tensor

    def __init__(self, weight: Any, strides: Sequence[int]) -> None:
        self.weight, self.strides, self.own = weight, strides, (own := local(weight))
        first = start = own_rows(weight).start * weight.shape[1:].numel()
        end = stop = start + own.numel()
        if own.is_cpu and own.numel():
            first, end = start - start % ALIGNMENT, min(stop + -stop % ALIGNMENT, weight.numel())
        self._margin = start - first
        self.is_copy = (first, end) != (start, stop) or tuple(strides) != weight.stride()
        self.piece = nn.Parameter(own.new_zeros(end - first) if self.is_copy else own.view(-1))

    def rows(self, flat: Tensor | None) -> Tensor:
        """Within the piece, or a tensor like it."""
        assert flat is not None
        return flat.detach()[self._margin :].as_strided(self.own.shape, self.strides)

    def widened(self, whole: Any) -> Tensor:
        self.rows(flat := self.own.new_zeros(len(self.piece))).copy_(own_part(whole, self.weight))
        return flat


class SlicedState:
    """Its `state_dict` is that of an optimizer of the whole weights, with a DTensor for each tensor of theirs."""

    optimizer: Any
    """Of the parameters in `own_groups`."""

    def __init__(self, groups: Sequence[Sequence[Tensor]], strides: Mapping[Tensor, Sequence[int]], group: Group):
        windows = [[_Window(each, strides[each]) for each in members] for members in groups]
        self.own_groups = [[each.piece for each in members] for members in windows]
        self._windows, self._group = [each for members in windows for each in members], group

    def use(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """Step on these rows of each weight's gradient."""
        for each in self._windows:
            each.gradient = gradients[each.weight]
            each.piece.grad = each.piece.new_zeros(len(each.piece)) if each.is_copy else each.gradient.view(-1)

    def norm(self, by_rows: bool) -> Tensor:
        gradients, weights, strides = zip(*((w.gradient, w.weight, w.strides) for w in self._windows), strict=True)
        return sliced_norm(gradients, weights, strides, by_rows, self._group)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        copies = [each for each in self._windows if each.is_copy]
        for each in copies:
            each.rows(each.piece).copy_(each.own)
            each.rows(each.piece.grad).copy_(each.gradient)
        yield
        for each in copies:
            each.own.copy_(each.rows(each.piece))

    def state_dict(self) -> dict[str, Any]:
        saved: dict[str, Any] = self.optimizer.state_dict()
        for number, known in saved["state"].items():
            window = self._windows[number]
            saved["state"][number] = {
                key: cut_like(window.rows(value), window.weight) if is_by_weight(key, value) else value
                for key, value in known.items()
            }
        return saved

    def load_state_dict(self, stored: Mapping[str, Any]) -> None:
        state = {
            number: {
                key: self._windows[number].widened(value) if is_by_weight(key, value) else copy.deepcopy(value)
                for key, value in known.items()
            }
            for number, known in stored["state"].items()
        }
        self.optimizer.load_state_dict({"state": state, "param_groups": stored["param_groups"]})
