"""Takes the products that give large weights' gradients out of a trace, to run them straight into the flat sum.

Inductor would write each one to memory of its own, and then copy it.
"""

import copy
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, fx, nn

LEAST = 65_536
"""A gradient with fewer numbers is copied in less time than Python needs to call its product."""


class LateProducts:
    def __init__(self, traced: fx.GraphModule) -> None:
        graph = copy.deepcopy(traced.graph)
        joined: Any = graph.output_node().all_input_nodes[0]
        pieces: list[fx.Node] = list(joined.args[0])
        changes = [each for each in graph.nodes if each.op == "call_function" and _is_in_place(each.target)]
        self.shapes: dict[int, torch.Size] = {}
        """Of the products that are taken out, by their places among the pieces of the trace's output."""
        self._sizes = [each.meta["val"].numel() for each in pieces]
        chains = {}
        for place, piece in enumerate(pieces):
            chain = _back_to_product(piece)
            # After the product, an operation in place might change a factor.
            if chain and _pays(chain[-1]) and pieces.count(piece) == 1 and all(each < chain[-1] for each in changes):
                chains[place], self.shapes[place] = chain, chain[-1].meta["val"].shape
        others = [each for place, each in enumerate(pieces) if place not in chains]
        graph.output_node().update_arg(0, [*others, *(each for chain in chains.values() for each in chain[-1].args)])
        for node in (joined, *(node for chain in chains.values() for node in chain)):
            graph.erase_node(node)
        self.graph = fx.GraphModule(nn.Module(), graph) if chains else traced
        """It returns the other pieces, and then each product's two factors."""

    def after(self, kernel: Callable[[list[Tensor]], list[Tensor]]) -> Callable[[list[Tensor]], list[Tensor]]:
        """From a kernel of `graph`, one that gives the trace's output. Its result lasts until the next kernel runs."""
        if not self.shapes:
            return kernel
        views = (flat := _scratch(sum(self._sizes))).split(self._sizes)
        others = [each for place, each in enumerate(views) if place not in self.shapes]
        products = [views[place].view(shape) for place, shape in self.shapes.items()]

        def whole(inputs: list[Tensor]) -> list[Tensor]:
            outputs, count = kernel(inputs), len(others)
            torch._foreach_copy_(others, outputs[:count])
            for product, left, right in zip(products, outputs[count::2], outputs[count + 1 :: 2], strict=True):
                torch.mm(left, right, out=product)
            return [flat]

        return whole


@lru_cache(4)
def _scratch(size: int) -> Tensor:
    """An objective's kernels for several shapes of chunk share one."""
    return torch.empty(size)


def _is_in_place(operation: object) -> bool:
    return isinstance(operation, torch._ops.OpOverload) and operation._schema.is_mutable


def _back_to_product(piece: fx.Node) -> list[fx.Node]:
    """The views by which `piece` is all of a product's memory, and then that product, if nothing else uses them."""
    chain = [piece]
    while getattr(chain[-1].target, "is_view", False):
        chain.append(chain[-1].all_input_nodes[0])
    if chain[-1].target is not torch.ops.aten.mm.default or any(len(each.users) > 1 for each in chain):
        return []
    flat, product = piece.meta["val"], chain[-1].meta["val"]
    return chain if flat.is_contiguous() and flat.numel() == product.numel() else []


def _pays(product: fx.Node) -> bool:
    """Its factors are kept until the graph ends, so they must not need more memory than it does."""
    (rows, inner), columns = product.all_input_nodes[0].meta["val"].shape, product.meta["val"].shape[1]
    return bool(rows * columns >= max(LEAST, inner * (rows + columns)))
