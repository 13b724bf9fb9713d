"""A language model's cross-entropy, computed for a few tokens at a time, so that its logits are never all held.

Each piece's gradient is taken at once, so nothing is computed twice. All of it happens within the model's own call,
as that is when sharded weights are whole.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from paceline.spec.training.chunks import PIECE_LOGITS
from paceline_trainers.pretrained.reading import quietly


class TokenLosses(NamedTuple):
    mean: Tensor
    each: Tensor  # (tokens,), with no gradient
    router: Tensor | None
    """The loss that balances a mixture's experts, if it was asked for."""


def token_losses(
    model: Any, places: Tensor, targets: Tensor, inputs: Mapping[str, Any], in_pieces: bool = True
) -> TokenLosses:
    """Runs `model` on `inputs`. `places` count through its rows, and say where each of `targets` is predicted."""
    layer, tail, hidden = model.get_output_embeddings(), _Tail(), list[Tensor]()
    size = max(1, PIECE_LOGITS[targets.device.type] // len(layer.weight))
    in_pieces &= len(targets) > size

    def before_layer(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        hidden.append(arguments[0].flatten(0, -2).index_select(0, places)[None])
        return hidden[0][:, :1].detach() if in_pieces else hidden[0]

    def after_layer(_: nn.Module, __: object, logits: Tensor) -> None:
        tail.begin(logits)
        within.enter_context(tail)

    def after_model(_: nn.Module, __: object, output: Any) -> TokenLosses:
        within.close()
        if in_pieces:
            mean, each = _in_pieces(layer, tail, output.logits, hidden.pop(), targets, size)
        else:
            each = functional.cross_entropy(output.logits.squeeze(0).float(), targets, reduction="none")
            mean = each.mean()
        return TokenLosses(mean, each.detach(), getattr(output, "aux_loss", None))

    with model.register_forward_hook(after_model, prepend=True), quietly(), ExitStack() as within:
        within.enter_context(layer.register_forward_pre_hook(before_layer))
        if in_pieces:
            within.enter_context(layer.register_forward_hook(after_layer))
        return TokenLosses(*model(**inputs, use_cache=False))


class _Tail(TorchFunctionMode):
    """Notes what a model does to its output layer's result, such as scaling or soft-capping, to do it to each piece.

    No config tells that: Granite divides by its `logits_scaling`, and HyperCLOVA X multiplies by it.
    """

    def begin(self, logits: Tensor) -> None:
        self._first, self._derived = logits, {id(logits)}
        self._steps: list[tuple[Callable[..., Tensor], Any, Any, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and not self._derived.isdisjoint(map(id, args)):
            self._derived.add(id(result))
            self._steps.append((func, args, kwargs or {}, result))
        return result

    def repeat(self, logits: Tensor, until: Tensor) -> Tensor:
        """What `until` would have been, had the layer given these `logits`."""
        values = {id(self._first): logits}
        for func, args, kwargs, result in self._steps:
            values[id(result)] = func(*(values.get(id(each), each) for each in args), **kwargs)
        return values[id(until)]


def _in_pieces(
    layer: nn.Module, tail: _Tail, last: Tensor, hidden: Tensor, targets: Tensor, size: int
) -> tuple[Tensor, Tensor]:
    """The mean loss, and each token's. `hidden` is (1, tokens, width)."""
    device, learns = hidden.device.type, torch.is_grad_enabled()
    trained = {name: each for name, each in layer.named_parameters() if each.requires_grad and learns}
    half = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    weights = {  # cast once, and not for each piece
        name: each.detach().to(half or each.dtype).requires_grad_(name in trained)
        for name, each in layer.named_parameters()
    }
    losses, slopes, sums = list[Tensor](), list[Tensor](), list[Tensor]()

    def add(piece: Tensor, wanted: Tensor) -> None:
        logits = tail.repeat(torch.func.functional_call(layer, weights, piece.requires_grad_(learns)), last)
        each, of_logits = _cross_entropy(logits.detach()[0], wanted, learns)
        losses.append(each)
        if of_logits is None:
            return
        with torch.autocast(device, enabled=False):
            slope, *found = torch.autograd.grad(logits, [piece, *map(weights.__getitem__, trained)], of_logits[None])
        slopes.append(slope)
        for total, gradient in zip(sums, found, strict=False):
            total.add_(gradient)
        sums[:] = sums or [gradient.float() for gradient in found]

    for piece, wanted in zip(hidden.detach().split(size, 1), targets.split(size), strict=True):
        add(piece, wanted)
    total = (each := torch.cat(losses)).sum()
    if learns:
        gradients = [torch.cat(slopes, 1), *sums]
        total = _Known.apply(total, gradients, hidden, *trained.values())  # type: ignore[no-untyped-call]
    return total / len(targets), each


def _cross_entropy(logits: Tensor, targets: Tensor, learns: bool) -> tuple[Tensor, Tensor | None]:
    """Each token's, and the gradient of their sum. autograd would go through the memory twice more for that."""
    scores, wanted = logits.float().log_softmax(1), (torch.arange(len(targets), device=targets.device), targets)
    losses = -scores[wanted]
    if not learns:
        return losses, None
    gradient = torch.exp(scores, out=torch.empty_like(logits))
    gradient[wanted] = torch.expm1(-losses).to(gradient.dtype)
    return losses, gradient


class _Known(torch.autograd.Function):
    """Joins a loss to the graph, given its gradients with respect to `inputs`. They serve one backward pass."""

    @staticmethod
    def forward(context: Any, loss: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        context.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(each.mul_(slope) for each in vars(context).pop("gradients"))
