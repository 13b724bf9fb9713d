"""Records a chunk's forward pass, losses and backward pass as one graph of tensor operations.

The graph takes every tensor that it reads as an input, so it follows the weights as they change in place. Whatever
Python decided while it was recorded stays as it was, which is why only a `traceable` trainer is recorded.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from paceline_trainers.engine.batches import Batch
from paceline_trainers.engine.distributed.gradients import SCALARS
from paceline_trainers.engine.errors import TrainingError
from paceline_trainers.engine.optim.optimizers import PartOptimizer
from paceline_trainers.engine.parts import Losses
from paceline_trainers.engine.totals import ChunkTotals, ScalarNames

_READERS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__"}
_INDEXING = (torch.ops.aten.index.Tensor, torch.ops.aten.index_put.default, torch.ops.aten.index_put_.default)


class UntraceableError(Exception):
    """Its message says why."""


@dataclass(frozen=True)
class Trace:
    graph: fx.GraphModule
    """From the inputs and `held` to a list of one tensor."""
    held: list[Tensor]
    layout: ScalarNames
    """It is empty if there is no backward pass."""
    digest: str
    """Of the operations and the inputs' layouts, but not of any tensor's values."""


class _NoReading(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _READERS:
            raise UntraceableError(f"it reads a tensor's value in Python, through {func.__name__}")
        return func(*args, **(kwargs or {}))


def trace(
    pieces: Callable[[Batch], Iterable[tuple[Losses, bool]]],
    chunk: Batch,
    batch_rows: int,
    parts: Mapping[str, PartOptimizer],
) -> Trace:
    """From the chunk's tensors and its plain denominator to what `GradientBuffer.add_whole` takes.

    This runs the objective once. The caller puts back any buffers and generators that it changes.
    """
    layout = ScalarNames()

    def flat_sums(*tensors: Tensor) -> list[Tensor]:
        nonlocal layout
        *columns, plain_denominator = tensors
        totals = ChunkTotals(chunk.rows, batch_rows, zero := torch.zeros_like(plain_denominator), ScalarNames())
        sums: dict[str, Sequence[Tensor]] = {}

        def backward(name: str, loss: Tensor, retain_graph: bool) -> None:
            if name not in parts:
                raise UntraceableError(f'it has no part "{name}"')
            found = torch.autograd.grad(loss, parts[name].parameters, retain_graph=retain_graph, materialize_grads=True)
            sums[name] = list(map(torch.add, sums[name], found)) if name in sums else found

        with _NoReading():
            for piece, _ in pieces(Batch(zip(chunk, columns, strict=True))):
                totals.add(piece, backward)
        layout, scalars = totals.finish(plain_denominator)
        pairs = [pair for name in layout.losses for pair in zip(sums[name], parts[name].parameters, strict=True)]
        gradients = [_in_memory_order(gradient.float(), like) for gradient, like in pairs]
        return [torch.cat([torch.stack(scalars), zero.expand(SCALARS - len(scalars)), *gradients])]

    inputs = [*(each.detach() for each in chunk.values()), torch.zeros((), device=next(iter(chunk.values())).device)]
    recorded = _record(flat_sums, inputs)
    return replace(recorded, layout=layout)


def trace_forward(function: Callable[[Tensor], Tensor], rows: Tensor) -> Trace:
    """The same for a function that needs no gradients."""

    def forward(rows: Tensor) -> list[Tensor]:
        with torch.no_grad(), _NoReading():
            return [function(rows)]

    return _record(forward, [rows])


def _record(function: Callable[..., list[Tensor]], inputs: list[Tensor]) -> Trace:
    try:
        recorded = make_fx(function)(*inputs)
    except (RuntimeError, NotImplementedError) as error:  # if the fault is the objective's, it recurs in eager mode
        if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError | TrainingError):
            raise
        raise UntraceableError(str(error).partition("\n")[0]) from error
    _check_shapes_are_fixed(recorded.graph)
    graph, held = _with_held_tensors_as_inputs(recorded)
    described = [(each.shape, each.stride(), each.dtype) for each in (*inputs, *held)]
    return Trace(graph, held, ScalarNames(), hashlib.sha256(f"{graph.code}{described}".encode()).hexdigest())


def _in_memory_order(gradient: Tensor, like: Tensor) -> Tensor:
    return gradient.permute(sorted(range(like.dim()), key=like.stride, reverse=True)).reshape(-1)


def _check_shapes_are_fixed(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.target in _INDEXING:
            varies = any(each is not None and each.meta["val"].dtype == torch.bool for each in node.args[1])
        else:
            varies = torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())
        if varies:
            raise UntraceableError(f"the shape that {node.target} gives depends on the values")


def _with_held_tensors_as_inputs(recorded: fx.GraphModule) -> tuple[fx.GraphModule, list[Tensor]]:
    graph = recorded.graph
    *_, last = graph.find_nodes(op="placeholder")
    held: dict[int, tuple[fx.Node, Tensor]] = {}
    for node in graph.find_nodes(op="get_attr"):
        if not isinstance(tensor := getattr(recorded, node.target), Tensor):
            raise UntraceableError(f"it passes a {type(tensor).__name__} to an operation")
        if id(tensor) not in held:
            with graph.inserting_after(last):
                last = graph.placeholder(f"held_{len(held)}")
            held[id(tensor)] = last, tensor.detach()
        node.replace_all_uses_with(held[id(tensor)][0])
        graph.erase_node(node)
    graph.set_codegen(fx.graph.CodeGen())
    return fx.GraphModule(nn.Module(), graph), [tensor for _, tensor in held.values()]
