"""The fused losses as PyTorch operators, with autograd, autocast and `torch.compile` support.

Each loss has a module of its own name here, with `allocate`, `forward` and `backward`. It is imported, and Triton with
it, at the first call.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

Operator = Callable[[list[Tensor], list[float]], list[Tensor]]


def _declare(name: str) -> Operator:
    """An operator from inputs and settings to the loss, followed by what its backward pass needs."""

    def kernels() -> Any:
        return import_module(f"fastuda.kernels.{name}")

    def outputs(inputs: list[Tensor], settings: list[float]) -> list[Tensor]:
        return [inputs[0].new_empty((), dtype=torch.float32), *kernels().allocate(*inputs)]

    def gradient(
        upstream: Tensor, inputs: list[Tensor], saved: list[Tensor], settings: list[float], side: int
    ) -> Tensor:
        return inputs[side].new_empty(inputs[side].shape)

    @torch.library.custom_op(f"fastuda::{name}", mutates_args=())
    def forward(inputs: list[Tensor], settings: list[float]) -> list[Tensor]:
        results = outputs(inputs, settings)
        with torch.cuda.device_of(inputs[0]):
            kernels().forward(*(tensor.contiguous() for tensor in inputs), *results, *settings)
        return results

    @torch.library.custom_op(f"fastuda::{name}_backward", mutates_args=())
    def backward(
        upstream: Tensor, inputs: list[Tensor], saved: list[Tensor], settings: list[float], side: int
    ) -> Tensor:
        result = gradient(upstream, inputs, saved, settings, side)
        with torch.cuda.device_of(result):
            kernels().backward(result, upstream, side, *(tensor.contiguous() for tensor in inputs), *saved, *settings)
        return result

    def keep(ctx: Any, inputs: tuple[list[Tensor], list[float]], output: list[Tensor]) -> None:
        tensors, ctx.settings = inputs
        ctx.wanted = [tensor.requires_grad for tensor in tensors]
        ctx.save_for_backward(*tensors, *output[1:])
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, upstream: list[Tensor]) -> tuple[list[Tensor | None], None]:
        tensors, count = list(ctx.saved_tensors), len(ctx.wanted)
        arguments = (upstream[0], tensors[:count], tensors[count:], ctx.settings)
        return [backward(*arguments, side) if wanted else None for side, wanted in enumerate(ctx.wanted)], None

    forward.register_fake(outputs)
    backward.register_fake(gradient)
    forward.register_autograd(differentiate, setup_context=keep)
    return forward


_cross_correlation = _declare("cross_correlation")
_instance_correlation = _declare("instance_correlation")
_mcc = _declare("mcc")
_leco = _declare("leco")


def cross_correlation(a: Tensor, b: Tensor) -> Tensor:
    # The operator has no setting, but autograd would take an empty list for a list of tensors.
    return _cross_correlation([a, b], [0.0])[0]


def instance_correlation(
    z_strong: Tensor, z_neighbors: Tensor, source_bank: Tensor, temperature: float, off_diagonal: float
) -> Tensor:
    count = source_bank.shape[0]
    per_pair = off_diagonal / (count * (count - 1)) if count > 1 else 0.0
    return _instance_correlation([z_strong, z_neighbors, source_bank.detach()], [1 / temperature, per_pair])[0]


def mcc(logits: Tensor, temperature: float, weighted: bool) -> Tensor:
    return _mcc([logits], [1 / temperature, float(weighted)])[0]


def leco(weak_logits: Tensor, strong_logits: Tensor, temperature: float) -> Tensor:
    return _leco([weak_logits, strong_logits], [1 / temperature])[0]
