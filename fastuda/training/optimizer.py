"""A fused optimizer whose learning rates and state are tensors from the start."""

from collections.abc import Iterable
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from fastuda.runtime.sections import NonNegative, Positive, Section

ADAMW_DEFAULTS = {"lr": 1e-3, "backbone_lr_scale": 0.01, "weight_decay": 0.05}


class OptimizerConfig(Section):
    name: Literal["auto", "sgd", "adamw"] = "auto"
    lr: Positive = 1e-2
    lr_scale: Positive = 1.0
    backbone_lr_scale: NonNegative = 0.1
    weight_decay: NonNegative = 5e-4
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.9


def resolve_optimizer(
    config: OptimizerConfig, backbone: nn.Module, frozen: bool, adaptive: bool = False
) -> OptimizerConfig:
    """`auto` is SGD. It is AdamW where an `adaptive` one is needed, and to fine-tune a ViT or its like."""
    adaptive = adaptive and "lr" not in config.model_fields_set  # a rate that is given alone is meant for SGD
    layer_norm = any(isinstance(module, nn.LayerNorm) for module in backbone.modules())
    name = config.name if config.name != "auto" else "adamw" if (layer_norm or adaptive) and not frozen else "sgd"
    bolder = {"backbone_lr_scale": 0.1} if adaptive and not layer_norm else {}
    config = config.with_defaults(**ADAMW_DEFAULTS | bolder) if name == "adamw" else config
    return config.model_copy(update={"name": name})


def make_optimizer(
    config: OptimizerConfig, backbone: Iterable[Tensor], head: Iterable[Tensor], device: torch.device
) -> torch.optim.Optimizer:
    head_rate = config.lr * config.lr_scale
    rates = ((backbone, head_rate * config.backbone_lr_scale), (head, head_rate))
    groups = [
        {"params": [p for p in parameters if p.requires_grad], "lr": torch.zeros((), device=device), "peak_lr": rate}
        for parameters, rate in rates
    ]
    optimizer: torch.optim.Optimizer
    if config.name == "sgd":
        optimizer = torch.optim.SGD(
            groups, momentum=config.momentum, nesterov=True, weight_decay=config.weight_decay, fused=True
        )
    else:
        optimizer = torch.optim.AdamW(
            groups,
            betas=(config.momentum, 0.999),
            weight_decay=config.weight_decay,
            fused=True,
            capturable=device.type == "cuda",
        )
    # Made lazily, the state would be garbage after a skipped first step, and missing from early checkpoints.
    moments = ("momentum_buffer",) if config.name == "sgd" else ("exp_avg", "exp_avg_sq")
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        optimizer.state[parameter] = {name: torch.zeros_like(parameter) for name in moments}
        if config.name == "adamw":
            optimizer.state[parameter]["step"] = torch.zeros((), device=device)
    return optimizer


def set_learning_rates(optimizer: torch.optim.Optimizer, progress: Tensor) -> None:
    decay = (1 + 10 * progress) ** -0.75
    for group in optimizer.param_groups:
        torch.mul(decay, group["peak_lr"], out=group["lr"])


def optimizer_state(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    return {
        f"{number}.{name}": tensor
        for number, state in enumerate(optimizer.state.values())
        for name, tensor in state.items()
    }
