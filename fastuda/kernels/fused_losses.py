"""The fused losses as PyTorch operators, with autograd, autocast and `torch.compile` support.

Each loss has a module of its own name here, with `allocate`, `forward` and `backward`. It is imported, and Triton with
it, at the first call.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastuda.kernels import shards


def _declare(name: str) -> Callable[[list[Tensor], list[float]], Tensor]:
    """A function from inputs and settings to the loss."""
    kernels: Callable[[], Any] = cache(lambda: import_module(f"fastuda.kernels.{name}"))

    def outputs(inputs: list[Tensor], settings: list[float]) -> list[Tensor]:
        """The loss, followed by what its backward pass needs."""
        return [inputs[0].new_empty((), dtype=torch.float32), *kernels().allocate(*inputs)]

    def gradient(
        upstream: Tensor, inputs: list[Tensor], saved: list[Tensor], settings: list[float], side: int
    ) -> Tensor:
        return inputs[side].new_empty(inputs[side].shape)

    def forward(inputs: list[Tensor], settings: list[float]) -> list[Tensor]:
        results = outputs(inputs, settings)
        with torch.cuda.device_of(inputs[0]):
            kernels().forward(*(tensor.contiguous() for tensor in inputs), *results, *settings)
        return results

    def backward(
        upstream: Tensor, inputs: list[Tensor], saved: list[Tensor], settings: list[float], side: int
    ) -> Tensor:
        result = gradient(upstream, inputs, saved, settings, side)
        with torch.cuda.device_of(result):
            kernels().backward(result, upstream, side, *(tensor.contiguous() for tensor in inputs), *saved, *settings)
        return result

    def keep(ctx: Any, inputs: list[Tensor], settings: list[float], saved: list[Tensor]) -> None:
        ctx.settings, ctx.wanted = settings, [tensor.requires_grad for tensor in inputs]
        ctx.save_for_backward(*inputs, *saved)

    def differentiate(ctx: Any, upstream: Tensor, launch: Callable[..., Tensor]) -> list[Tensor | None]:
        tensors, count = list(ctx.saved_tensors), len(ctx.wanted)
        arguments = (upstream, tensors[:count], tensors[count:], ctx.settings)
        return [launch(*arguments, side) if wanted else None for side, wanted in enumerate(ctx.wanted)]

    def set_up(ctx: Any, inputs: tuple[list[Tensor], list[float]], output: list[Tensor]) -> None:
        keep(ctx, *inputs, output[1:])
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    operator = torch.library.custom_op(f"fastuda::{name}", forward, mutates_args=())
    backward_operator = torch.library.custom_op(f"fastuda::{name}_backward", backward, mutates_args=())
    operator.register_fake(outputs)
    backward_operator.register_fake(gradient)
    operator.register_autograd(
        lambda ctx, upstream: (differentiate(ctx, upstream[0], backward_operator), None), setup_context=set_up
    )

    class Direct(torch.autograd.Function):
        """Saves the host the operator's dispatch, which only the compiler needs."""

        @staticmethod
        def forward(ctx: Any, settings: list[float], *inputs: Tensor) -> Tensor:
            loss, *saved = forward(list(inputs), settings)
            keep(ctx, list(inputs), settings, saved)
            return loss

        @staticmethod
        @once_differentiable
        def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
            return None, *differentiate(ctx, upstream, backward)

    def run(inputs: list[Tensor], settings: list[float]) -> Tensor:
        loss: Tensor = (
            operator(inputs, settings)[0] if torch.compiler.is_compiling() else Direct.apply(settings, *inputs)
        )
        return loss

    return run


_cross_correlation = _declare("cross_correlation")
_instance_correlation = _declare("instance_correlation")
_mcc = _declare("mcc")
_leco = _declare("leco")


def cross_correlation(a: Tensor, b: Tensor) -> Tensor:
    # The operator has no setting, but autograd would take an empty list for a list of tensors.
    return _cross_correlation([a, b], [0.0])


def instance_correlation(
    z_strong: Tensor,
    z_neighbors: Tensor,
    source_bank: Tensor,
    temperature: float,
    off_diagonal: float,
    sharded: bool = False,
) -> Tensor:
    count = source_bank.shape[0]
    per_pair = off_diagonal / (count * (count - 1)) if count > 1 else 0.0
    rows = shards.own_rows(source_bank) if sharded else source_bank
    settings = [1 / temperature, 1 / count, per_pair, float(sharded)]
    return _instance_correlation([z_strong, z_neighbors, rows.detach()], settings)


def mcc(logits: Tensor, temperature: float, weighted: bool) -> Tensor:
    return _mcc([logits], [1 / temperature, float(weighted)])


def leco(weak_logits: Tensor, strong_logits: Tensor, temperature: float) -> Tensor:
    return _leco([weak_logits, strong_logits], [1 / temperature])
