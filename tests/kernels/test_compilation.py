"""Every kernel compiles ahead of time, with no GPU, and keeps to its registers."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import ROOT, child_environment

pytest.importorskip("triton")

# Batch, classes, bank rows, image size and dtype. Triton treats a size of 1 as a constant, which needs its own case.
CASES = [
    [77, 129, 250_001, 299, "float32"],
    [32, 31, 152_397, 224, "float32"],
    [1024, 1000, 2817, 112, "bfloat16"],
    [1, 2, 1, 14, "float16"],
]
# The shared memory that a block may have, in KiB. From Ampere on, the kernels keep to the smallest card's.
SHARED_MEMORY = {75: 64, 80: 99, 86: 99, 90: 99, 100: 99}


def launched_kernels():
    return {
        f"{file.stem}.{name}"
        for file in (ROOT / "fastuda" / "kernels").glob("*.py")
        for name in re.findall(r"^ +(_\w+)\[", file.read_text(), re.MULTILINE)
    }


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_compiles_without_spills(architecture):
    cases = CASES[1:3] if architecture in (75, 86) else CASES  # these two take the most shared memory
    command = [sys.executable, Path(__file__).with_name("compile_ahead.py"), str(architecture), json.dumps(cases)]
    environment = child_environment(TRITON_DEFAULT_FP_FUSION="0")  # the default from Triton 3.10
    kernels = list(map(json.loads, subprocess.check_output(command, env=environment, text=True).splitlines()))
    assert [kernel for kernel in kernels if not kernel["fma"]] == []
    assert {kernel["kernel"] for kernel in kernels} == launched_kernels()
    assert [kernel for kernel in kernels if kernel["stack"] or kernel["local"]] == []
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[architecture] * 1024


@pytest.mark.parametrize("name", ["cross_correlation", "instance_correlation", "mcc", "leco"])
def test_operators_keep_pytorchs_contract(name, kernel_device):
    import fastuda.kernels.fused_losses  # noqa: F401

    a, b = (torch.rand(5, 6, device=kernel_device, requires_grad=True) for _ in range(2))
    arguments = {
        "cross_correlation": ([a, b], [0.0]),
        "instance_correlation": ([a, b, torch.randn(9, 6, device=kernel_device)], [10.0, 1 / 9, 0.1, 0.0]),
        "mcc": ([a], [0.4, 1.0]),
        "leco": ([a, b], [0.4]),
    }
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    results = torch.library.opcheck(getattr(torch.ops.fastuda, name).default, arguments[name], test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_the_instance_loss_at_visdas_size():
    from fastuda.kernels import fused_losses
    from fastuda.losses import plain

    z, neighbors, bank = (torch.randn(rows, 256, device="cuda") for rows in (32, 32, 152_397))
    z.requires_grad_()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    value = fused_losses.instance_correlation(z, neighbors, bank, 0.1, 11)
    (gradient,) = torch.autograd.grad(value, z)
    assert torch.cuda.max_memory_allocated() - before <= 32e6
    expected = plain.instance_correlation(z.double(), neighbors.double(), bank.double(), 0.1, 11)
    torch.testing.assert_close(value.double(), expected, rtol=1e-4, atol=0)
    (wanted,) = torch.autograd.grad(expected, z)
    assert (gradient - wanted).norm() < 2e-3 * wanted.norm()
