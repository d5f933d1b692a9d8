"""The kernels between a ResNet's convolutions, against PyTorch's layers in float64."""

from copy import deepcopy

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import max_pool2d

pytest.importorskip("triton")

from fastuda.kernels.batch_norm import batch_norm, residual_batch_norm
from fastuda.kernels.max_pool import max_pool

TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
few = settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
shapes = st.tuples(st.integers(2, 4), st.sampled_from([1, 3, 64, 80]), st.integers(1, 9), st.integers(2, 9))


def assert_near(found, expected, tolerance):
    assert found.shape == expected.shape
    assert (found.double() - expected).norm() <= tolerance * expected.norm()


def check_batch_norm(device, shape, kind, dtype=torch.float32, mean=0.5, training=True):
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(shape[1], eps=1e-3, momentum=0.3, device=device).train(training)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.normal_()
    norm.running_var.abs_()
    exact = deepcopy(norm).double()
    x, shortcut, *upstreams = torch.randn(4, *shape, device=device).to(dtype)
    inputs = [(x + mean).requires_grad_(), shortcut.requires_grad_()]
    wide = [each.detach().double().requires_grad_() for each in inputs]

    expected = exact(wide[0]) + (wide[1] if kind in ("shortcut", "twins") else 0)
    expected = expected if kind == "plain" else expected.relu()
    if kind in ("shortcut", "twins"):
        found = residual_batch_norm(inputs[0], norm, inputs[1])[kind == "shortcut" :]
    else:
        found = [batch_norm(inputs[0], norm, relu=kind == "relu")]
    torch.autograd.backward(found, upstreams[: len(found)])
    expected.backward(sum(each.double() for each in upstreams[: len(found)]))

    tolerance = TOLERANCE[dtype] * max(1, mean / 10)
    for each in found:
        assert each.dtype == dtype
        assert_near(each, expected, tolerance)
    for ours, theirs in zip([*inputs, *norm.parameters()], [*wide, *exact.parameters()], strict=True):
        if theirs.grad is not None:
            assert_near(ours.grad, theirs.grad, 10 * tolerance if dtype == torch.float32 else tolerance)
    for ours, theirs in zip(norm.buffers(), exact.buffers(), strict=True):
        assert_near(ours, theirs.double(), 1e-5)


@pytest.mark.parametrize("kind", ["plain", "relu", "shortcut", "twins"])
@pytest.mark.parametrize("training", [True, False])
@few
@given(shape=shapes)
def test_batch_norm(kernel_device, kind, training, shape):
    check_batch_norm(kernel_device, shape, kind, training=training)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_batch_norm_in_half_precision(kernel_device, dtype):
    check_batch_norm(kernel_device, (3, 70, 5, 7), "twins", dtype)


def test_a_large_mean_does_not_cost_the_variance(kernel_device):
    check_batch_norm(kernel_device, (3, 8, 9, 9), "plain", mean=1000)


def test_a_program_takes_several_tiles(kernel_device, monkeypatch):
    from fastuda.kernels import batch_norm as module

    monkeypatch.setattr(module, "_tiling", lambda x, real=module._tiling: (*real(x)[:3], 4, 2))
    check_batch_norm(kernel_device, (4, 80, 9, 11), "twins")


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(96, 256, 56, 56), (36, 2048, 7, 7)])
def test_batch_norm_at_full_size(shape):
    check_batch_norm("cuda", shape, "twins", torch.bfloat16)


@few
@given(shape=shapes)
def test_max_pool_equals_pytorchs_ties_included(kernel_device, shape):
    torch.manual_seed(0)
    x = torch.randint(-3, 2, shape, device=kernel_device).float().requires_grad_()
    found, expected = max_pool(x), max_pool2d(x.double(), 3, 2, 1)
    upstream = torch.randint_like(found, -9, 9)
    assert torch.equal(found, expected.float())
    assert torch.equal(*(torch.autograd.grad(each, x, upstream)[0] for each in (found, expected)))


def test_a_nan_is_handed_on(kernel_device):
    x = torch.randn(2, 3, 4, 4, device=kernel_device)
    x[0, 1, 0, 0] = torch.nan
    assert max_pool(x).isnan().nonzero().tolist() == [[0, 1, 0, 0]]
    assert batch_norm(x, nn.BatchNorm2d(3, device=kernel_device), relu=True)[:, 1].isnan().all()
