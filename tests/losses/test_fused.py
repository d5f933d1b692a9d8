"""The four fused losses, in PyTorch and in Triton, against their dense float64 forms."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastuda import losses
from fastuda.runtime.libraries import installed
from tests import formulas
from tests.support import child_environment

NAMES = ["cross_correlation", "instance_correlation", "mcc", "leco"]
UPSTREAM = -2.5


@pytest.fixture(params=["torch", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    """The device for the inputs, with the public functions routed to the form under test."""
    if request.param == "interpreter" and (torch.cuda.is_available() or not installed("triton")):
        pytest.skip("needs Triton's interpreter")
    with losses.use("triton" if request.param == "interpreter" else "auto"):
        yield "cuda" if request.param == "cuda" else "cpu"


def draw(name, batch, width, seed=0, scale=3.0, bank=70):
    generator = torch.Generator().manual_seed(seed)
    first, noise = torch.randn(2, batch, width, generator=generator)
    first, second = scale * first, scale * (first + noise)
    if name == "instance_correlation":
        return [first, second, 2 * torch.randn(bank, width, generator=generator)]
    return {"cross_correlation": [first.softmax(1), second.softmax(1)], "mcc": [first], "leco": [first, second]}[name]


def differentiate(function, inputs, **options):
    leaves = [tensor.detach().requires_grad_(place < 2) for place, tensor in enumerate(inputs)]
    value = function(*leaves, **options)
    return value.detach(), torch.autograd.grad(UPSTREAM * value, leaves[:2])


def check(name, inputs, where, function=None, tolerance=2e-4, floor=1e-7, **options):
    value, gradients = differentiate(function or getattr(losses, name), [x.to(where) for x in inputs], **options)
    expected, expected_gradients = differentiate(getattr(formulas, name), [x.double() for x in inputs], **options)
    assert value.dtype == torch.float32
    torch.testing.assert_close(value.cpu().double(), expected, rtol=5e-5, atol=5e-7)
    for gradient, wanted, tensor in zip(gradients, expected_gradients, inputs, strict=False):
        assert gradient.dtype == tensor.dtype
        assert (gradient.cpu() - wanted).abs().max() <= tolerance * wanted.abs().max() + floor


@pytest.mark.parametrize("shape", [(32, 31), (1, 2), (2, 2), (7, 12), (67, 65), (5, 1001)])
@pytest.mark.parametrize("name", NAMES)
def test_value_and_gradient(name, shape, where):
    check(name, draw(name, *shape), where, floor=1e-7 if shape[0] > 2 else 1e-4)


@pytest.mark.parametrize("name", ["cross_correlation", "mcc", "leco"])
def test_a_batch_of_many_tiles(name, where):
    check(name, draw(name, 2100, 20), where)


@pytest.mark.parametrize("bank", [1, 2, 64, 65, 700])
def test_bank_sizes(bank, where, monkeypatch):
    monkeypatch.setattr("fastuda.losses.plain.ROWS_IN_CACHE", 64)
    if installed("triton"):  # several trips a program, the last one past the end
        monkeypatch.setattr("fastuda.kernels.instance_correlation.PROGRAMS", 4)
    check("instance_correlation", draw("instance_correlation", 9, 256, bank=bank), where, floor=1e-6)


def test_cosines_in_fixed_point(where, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("fastuda.kernels.instance_correlation.MAX_FP32_COSINES", 0)
    check("instance_correlation", draw("instance_correlation", 32, 256, bank=900), where, tolerance=5e-4)


def test_softmax_entries_below_the_range_of_fp32(where):
    inputs = draw("instance_correlation", 3, 4, bank=50)
    check("instance_correlation", inputs, where, tolerance=1e-3, temperature=0.01, off_diagonal=4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", NAMES)
def test_half_precision_inputs_accumulate_in_fp32(name, dtype, where):
    check(name, [x.to(dtype) for x in draw(name, 33, 31, scale=1.5)], where, tolerance=1e-2)


@pytest.mark.parametrize("name", NAMES)
def test_autocast_changes_nothing(name, where):
    def under_autocast(*inputs):
        with torch.autocast(where, torch.bfloat16):
            return getattr(losses, name)(*inputs)

    check(name, draw(name, 16, 12), where, under_autocast)


@pytest.mark.parametrize("name", NAMES)
def test_compiles_as_one_graph(name, where):
    torch.compiler.reset()
    backend = "inductor" if where == "cuda" else "aot_eager"
    compiled = torch.compile(getattr(losses, name), fullgraph=True, backend=backend)
    for batch in (16, 9):  # the second call has symbolic sizes
        check(name, draw(name, batch, 12), where, compiled)


@pytest.mark.parametrize("name", NAMES)
def test_strided_inputs(name, where):
    check(name, [x.T.contiguous().T for x in draw(name, 16, 12)], where)


def test_an_absent_class(where):
    a, b = draw("cross_correlation", 16, 7)
    a[:, 2] = b[:, 2] = a[:, 4] = 0
    check("cross_correlation", [a, b], where)
    weak, strong = draw("leco", 16, 7)
    weak[:, 2] = -400
    check("mcc", [weak], where)
    weak[:, 2] = -torch.inf
    check("leco", [weak, strong], where)


@pytest.mark.parametrize("name", ["cross_correlation", "mcc", "leco"])
def test_saturated_logits(name, where):
    check(name, draw(name, 32, 5, scale=60), where, floor=1e-6)


def test_the_gate_tells_confident_rows_apart(where):
    weak = torch.tensor([[50.0, 0, 0], [0, 60, 0], [0, 0, 70], [45, 0, 0]])
    check("leco", [weak, torch.eye(4, 3)], where)


def test_equal_rows_close_the_gate(where):
    for seed in range(8):
        weak, strong = draw("leco", 7, 5, seed)
        assert losses.leco(weak[:1].expand(7, 5).to(where), strong.to(where)) == 0


def test_options(where):
    check("mcc", draw("mcc", 9, 4), where, temperature=0.7, weighted=False)
    check("leco", draw("leco", 30, 4), where, temperature=9.0)
    check("instance_correlation", draw("instance_correlation", 9, 8), where, temperature=0.3, off_diagonal=0)


@pytest.mark.parametrize("name", NAMES)
def test_nan_reaches_the_value(name, where):
    inputs = draw(name, 5, 4)
    inputs[0][3, 1] = torch.nan
    assert getattr(losses, name)(*(x.to(where) for x in inputs)).isnan()


@pytest.mark.parametrize("name", NAMES)
def test_random_shapes(name, where):
    @settings(max_examples=8)
    @given(st.integers(3, 40), st.integers(2, 70), st.integers(0, 1000))
    def holds(batch, width, seed):
        check(name, draw(name, batch, width, seed, bank=2 + seed % 90), where, floor=1e-6)

    holds()


def test_a_bank_that_wants_a_gradient_gets_one(where):
    *sides, bank = draw("instance_correlation", 6, 8)
    leaf, exact = bank.to(where).clone().requires_grad_(), bank.double().requires_grad_()
    losses.instance_correlation(*(x.to(where) for x in sides), leaf).backward()
    formulas.instance_correlation(*(x.double() for x in sides), exact).backward()
    torch.testing.assert_close(leaf.grad.cpu().double(), exact.grad, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    "call",
    [
        lambda: losses.mcc(torch.ones(3)),
        lambda: losses.mcc(torch.ones(0, 3)),
        lambda: losses.mcc(torch.ones(2, 3), temperature=0),
        lambda: losses.mcc(torch.ones(2, 3, dtype=torch.int64)),
        lambda: losses.leco(torch.ones(2, 3), torch.ones(1, 3)),
        lambda: losses.instance_correlation(torch.ones(2, 3), torch.ones(2, 3), torch.ones(5, 4)),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(ValueError, match=r"Expected|temperature"):
        call()


MEMORY_SCRIPT = """
import re, torch
from fastuda.losses import instance_correlation
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = peak()
z, neighbors = torch.randn(32, 256, requires_grad=True), torch.randn(32, 256)
instance_correlation(z, neighbors, torch.randn(152_397, 256)).backward()
assert z.grad.isfinite().all() and z.grad.any()
print(before, peak())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_instance_loss_at_visdas_size_needs_under_1_gb():
    output = subprocess.check_output([sys.executable, "-c", MEMORY_SCRIPT], env=child_environment(), text=True)
    after_import, peak = map(int, output.split())
    assert peak - after_import < 0.5e9  # the bank is 0.16 GB of it; importing torch takes the other half
