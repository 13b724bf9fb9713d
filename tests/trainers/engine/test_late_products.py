"""Products that are taken out of a trace, against the whole trace."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from paceline_trainers.engine.compile.late_products import LateProducts
from tests.harness.results import largest_difference
from tests.trainers.jobs import train


def changing_a_factor(left, right):
    product = left @ right
    left.mul_(2)
    return [product]


PIECES = {
    "among others": (lambda left, right: [left, (left @ right).T.T, right, right.T @ left.T], [1, 3]),
    "transposed": (lambda left, right: [(left @ right).T], []),
    "in part": (lambda left, right: [(left @ right)[1:]], []),
    "used again": (lambda left, right: [product := left @ right, product.sum()], []),
    "twice": (lambda left, right: [(left @ right).view(-1)] * 2, []),
    "small": (lambda left, right: [left[:200] @ right], []),
    "smaller than its factors": (lambda left, right: [left.repeat(1, 50) @ right.repeat(50, 1)], []),
    "changing a factor": (changing_a_factor, []),
}


@pytest.mark.parametrize(("pieces", "taken"), PIECES.values(), ids=PIECES)
def test_only_a_large_product_that_is_a_whole_piece_is_taken_out(pieces, taken):
    def flat(*factors):
        return [torch.cat([each if each.dim() == 1 else each.reshape(-1) for each in pieces(*factors)])]

    def factors(seed):
        random = torch.Generator().manual_seed(seed)
        return [torch.randint(9, shape, generator=random).float() for shape in ((300, 4), (4, 250))]

    late = LateProducts(make_fx(flat)(*factors(0)))
    kernel = late.after(lambda inputs: late.graph(*inputs))
    assert list(late.shapes) == taken
    for seed in (1, 2):
        assert torch.equal(kernel(factors(seed))[0], flat(*factors(seed))[0])


def test_a_wide_network_in_several_chunks_has_the_eager_bits(tmp_path, monkeypatch):
    """The trace is not compiled, but is otherwise run as a kernel is."""
    made = []

    def kernel_for(trace, *_):
        made.append(late := LateProducts(trace.graph))
        return torch.no_grad()(late.after(lambda inputs: late.graph(*inputs)))

    monkeypatch.setattr("paceline_trainers.engine.compile.kernels.kernel_for", kernel_for)
    spec = {"trainer": {"kind": "supervised", "network": {"name": "mlp", "hidden": [300, 250, 300]}}}
    spec |= {"data": {"train": "builtin:digits"}, "batch_size": 100, "chunk_size": 20, "epochs": 1}
    late, eager = (train(None, spec | {"compile": each}, tmp_path) for each in (True, False))
    assert [list(each.shapes.values()) for each in made] == [[(250, 300), (300, 250)]]
    assert largest_difference(late.weights, eager.weights) == 0
