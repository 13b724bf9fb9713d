"""Each operation that is rewritten for the compiler, against torch's own."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from paceline_trainers.engine.compile import rewrites

aten = torch.ops.aten
few = settings(max_examples=15)


def noise(*shape, dtype=torch.float32):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)
    return values.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else values


def is_channels_last(images):
    return images.is_contiguous(memory_format=torch.channels_last) and not images.is_contiguous()


def operations_after_rewriting(function, *inputs, **tolerance):
    """It checks the outputs, and the gradients of the first."""

    def both_passes(*tensors):
        leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in tensors]
        first, *others = outputs if isinstance(outputs := function(*leaves), tuple) else [outputs]
        slopes = torch.arange(first.numel()).view(first.shape).sin().to(first.dtype)
        gradients = torch.autograd.grad(first, [each for each in leaves if each.requires_grad], slopes)
        return [each.detach() for each in (first, *others, *gradients)]

    graph = make_fx(both_passes)(*inputs)
    rewritten = rewrites.rewritten(graph, inputs)
    for found, expected in zip(rewritten(*inputs), both_passes(*inputs), strict=True):
        torch.testing.assert_close(found, expected, **(tolerance or {"rtol": 1e-4, "atol": 1e-4}))
        if expected.dim() == 4:
            assert is_channels_last(found) == is_channels_last(expected)
    return [node for node in rewritten.graph.nodes if node.op == "call_function"]


def targets(*arguments, **tolerance):
    return {
        getattr(each.target, "overloadpacket", None) for each in operations_after_rewriting(*arguments, **tolerance)
    }


@few
@given(st.tuples(st.integers(3, 9), st.integers(3, 9)), st.tuples(st.integers(1, 3), st.integers(2, 3)), st.booleans())
def test_pooling_picks_the_first_of_equal_values_in_images_of_any_size(size, kernel, ceil_mode):
    def pool(images):
        return functional.max_pool2d(images, kernel, ceil_mode=ceil_mode, return_indices=True)

    left = targets(pool, noise(2, 3, *size).round(), rtol=0, atol=0)
    assert not left & {aten.max_pool2d_with_indices, aten.max_pool2d_with_indices_backward}


@pytest.mark.parametrize("options", [{"stride": 1}, {"padding": 1}, {"dilation": 2}])
def test_pooling_whose_windows_do_not_tile_the_image_stays(options):
    left = targets(lambda images: functional.max_pool2d(images, 2, **options), noise(2, 3, 6, 6))
    assert {aten.max_pool2d_with_indices, aten.max_pool2d_with_indices_backward} <= left


def test_pooling_passes_a_nan_on():
    images = noise(2, 3, 4, 4)
    images[0, 1, 2, 3] = torch.nan
    pooled = rewrites.rewritten(lambda each: functional.max_pool2d(each, 2), [images])(images)
    assert pooled.isnan().nonzero().tolist() == [[0, 1, 1, 1]]


@few
@given(st.integers(1, 3), st.integers(1, 4), st.integers(2, 3), st.integers(2, 5), st.sampled_from([0, 3]))
def test_group_norm(count, groups, members, side, offset):
    def norm(images, weight, bias):
        return functional.group_norm(images, groups, weight, bias)

    channels = groups * members
    left = targets(norm, noise(count, channels, side, 3) + offset, noise(channels), noise(channels).cos())
    assert not left & {aten.native_group_norm, aten.native_group_norm_backward}


def test_group_norm_without_weights_stays():
    assert aten.native_group_norm in targets(lambda images: functional.group_norm(images, 2), noise(2, 4, 3, 3))


@few
@given(st.sampled_from([(), (3,)]), st.integers(1, 40), st.integers(1, 20), st.integers(1, 20), st.sampled_from([1, 2]))
def test_products_of_any_shape(batch, rows, inner, columns, beta):
    def product(bias, left, right):
        return (torch.baddbmm if batch else torch.addmm)(bias, left, right, beta=beta).view(-1)

    inputs = noise(columns), noise(*batch, rows, inner), noise(*batch, inner, columns)
    for node in operations_after_rewriting(product, *inputs):
        if node.target in (aten.mm.default, aten.bmm.default):
            assert not 1 < node.meta["val"].shape[-1] < 16 <= node.meta["val"].shape[-2]


def test_without_instructions_for_bf16_products_take_and_give_bf16_and_add_in_fp32(monkeypatch):
    def network(images, kernel, weight):
        return functional.linear(functional.conv2d(images, kernel).flatten(1), weight)

    monkeypatch.setattr(rewrites, "has_bf16", lambda: False)
    inputs = [noise(*shape, dtype=torch.bfloat16) for shape in ((20, 2, 4, 4), (3, 2, 3, 3), (5, 12))]
    products = (aten.mm.default, aten.convolution.default, aten.convolution_backward.default)
    nodes = [
        each for each in operations_after_rewriting(network, *inputs, rtol=0.02, atol=0.2) if each.target in products
    ]
    assert [each.args[0].meta["val"].dtype for each in nodes] == [torch.float32] * 5
