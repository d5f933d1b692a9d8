"""The public losses: check the arguments, then run the Triton or the PyTorch form."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch import Tensor

from fastuda.kernels import fused_losses  # Triton itself is imported at the first call
from fastuda.losses import plain
from fastuda.runtime.devices import is_nvidia
from fastuda.runtime.libraries import installed

_TRITON_ON_CUDA = installed("triton") and is_nvidia("cuda")
_form = "auto"  # a global, as torch.compile cannot read a context variable


@contextmanager
def use(form: str) -> Iterator[None]:
    """Within this block the losses take the form `triton` or `torch`. `auto` is Triton on an NVIDIA GPU."""
    global _form
    if form not in ("auto", "triton", "torch"):
        raise ValueError(f"Expected auto, triton or torch, got {form!r}.")
    before, _form = _form, form
    try:
        yield
    finally:
        _form = before


def _fused(*tensors: Tensor) -> bool:
    wanted = _form == "triton" or (_form == "auto" and _TRITON_ON_CUDA and tensors[0].is_cuda)
    return wanted and all(tensor.element_size() <= 4 for tensor in tensors)


def _check(*matrices: Tensor, temperature: float = 1.0) -> None:
    first = matrices[0]
    if any(each.ndim != 2 or each.shape != first.shape or each.numel() == 0 for each in matrices):
        raise ValueError(f"Expected non-empty matrices of one shape, got {[tuple(each.shape) for each in matrices]}.")
    if not all(each.is_floating_point() and each.device == first.device for each in matrices):
        raise ValueError("Expected floating-point tensors on one device.")
    if not temperature > 0:
        raise ValueError(f"The temperature must be positive, got {temperature}.")


def cross_correlation(a: Tensor, b: Tensor) -> Tensor:
    """`||cols(a)' cols(b) - I||^2 / K` for B x K inputs. `cols` scales each non-zero column to unit length."""
    _check(a, b)
    return fused_losses.cross_correlation(a, b) if _fused(a, b) else plain.cross_correlation(a, b)


def instance_correlation(
    z_strong: Tensor,
    z_neighbors: Tensor,
    source_bank: Tensor,
    temperature: float = 0.1,
    off_diagonal: float = 30,
    *,
    sharded: bool = False,
) -> Tensor:
    """`mean_i (1 - C_ii)^2 + off_diagonal * mean_{i != j} C_ij^2`, without forming the N x N matrix `C = A' D`.

    A and D are `cols(softmax(cosine(z, source_bank) / temperature))` of the two B x D inputs. The bank is N x D.
    With `sharded`, every process of `torch.distributed` gives the same inputs and works on its share of the bank. All
    get the whole value and gradients.
    """
    _check(z_strong, z_neighbors, temperature=temperature)
    _check(source_bank)
    if source_bank.shape[1] != z_strong.shape[1] or source_bank.device != z_strong.device:
        raise ValueError(f"Expected a bank of width {z_strong.shape[1]} on {z_strong.device}.")
    # The kernels and the shards treat the bank as a constant.
    constant = not source_bank.requires_grad
    sharded = sharded and constant and len(source_bank) >= dist.get_world_size()
    form = fused_losses if constant and _fused(z_strong, z_neighbors, source_bank) else plain
    loss: Tensor = form.instance_correlation(z_strong, z_neighbors, source_bank, temperature, off_diagonal, sharded)
    return loss


def mcc(logits: Tensor, temperature: float = 2.5, *, weighted: bool = True) -> Tensor:
    """Minimum class confusion of B x K logits: `(sum(C) - trace(C)) / K`.

    `C` is `p' diag(w) p` with rows scaled to sum to 1, `p = softmax(logits / temperature)`, and the weights
    `w = 1 + exp(-H(p))` carry no gradient. `weighted=False` sets them to 1.
    """
    _check(logits, temperature=temperature)
    return (
        fused_losses.mcc(logits, temperature, weighted) if _fused(logits) else plain.mcc(logits, temperature, weighted)
    )


def leco(weak_logits: Tensor, strong_logits: Tensor, temperature: float = 2.5) -> Tensor:
    """`mean_i [c_i < mean(c)] ||softmax(weak_i) - softmax(strong_i)||^2` for B x K logits.

    The gate uses the confusion `c_i = 1 - sum_k softmax(weak_i / temperature)_k^2` and has no gradient.
    """
    _check(weak_logits, strong_logits, temperature=temperature)
    if _fused(weak_logits, strong_logits):
        return fused_losses.leco(weak_logits, strong_logits, temperature)
    return plain.leco(weak_logits, strong_logits, temperature)
