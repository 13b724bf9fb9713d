"""Gradient caching (Gao et al. 2021): a loss over the whole batch, backpropagated one chunk at a time."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from paceline_trainers.engine.batches import Batch
from paceline_trainers.engine.errors import TrainingError
from paceline_trainers.engine.optim.optimizers import PartOptimizer
from paceline_trainers.engine.parts import Losses

Embed = Callable[[Batch], Mapping[str, Tensor]]


class GradientCache:
    """Each part's loss, differentiated by every row's tensors, and by the weights that the objective uses itself."""

    def __init__(self, objective: Callable[[Batch], Losses], whole: Batch, parts: Mapping[str, PartOptimizer]) -> None:
        leaves = {name: each.float().requires_grad_() for name, each in whole.items() if each.is_floating_point()}
        losses = objective(Batch(whole, **leaves))
        if not isinstance(losses, Losses) or losses.denominator is not None or not set(losses.parts) <= set(parts):
            raise TrainingError(
                "user_code", f"a joint objective returns Losses for {tuple(parts)}, with no denominator"
            )
        self._rows = whole.rows
        self._metrics = {name: value.detach() for name, value in losses.metrics.items()}
        self._values = {name: loss.detach() for name, loss in losses.parts.items()}
        self._by_row: dict[str, dict[str, Tensor]] = {}
        self._by_weight: dict[str, list[tuple[Tensor, Tensor]]] = {}
        for position, (part, loss) in enumerate(losses.parts.items(), start=1):
            weights = [each for each in parts[part].module.parameters() if each.requires_grad]  # as FSDP2 has them now
            more = position < len(losses.parts)
            found = torch.autograd.grad(loss, [*leaves.values(), *weights], retain_graph=more, allow_unused=True)
            self._by_row[part] = {name: each for name, each in zip(leaves, found, strict=False) if each is not None}
            self._by_weight[part] = [
                pair for pair in zip(weights, found[len(leaves) :], strict=True) if pair[1] is not None
            ]

    def losses_of(self, outputs: Mapping[str, Tensor], start: int) -> Losses:
        """Surrogate losses with the whole batch's values. Their mean over all chunks has its gradient, too."""
        rows, losses = Batch(outputs).rows, {}
        for part, value in self._values.items():
            pairs = [(outputs[name], each[start : start + rows]) for name, each in self._by_row[part].items()]
            pairs += self._by_weight[part] if start == 0 else []
            total = sum(((tensor * grad).sum() for tensor, grad in pairs), value.new_zeros((), requires_grad=True))
            losses[part] = value + (total - total.detach()) * (self._rows / rows)
        return Losses(metrics=self._metrics, denominator=None, **losses)
