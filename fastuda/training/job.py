"""Everything that can be checked before work starts, and `auto` resolved."""

from dataclasses import dataclass

import torch
from torch import nn

from fastuda.backends import check_fusing, resolve_backends
from fastuda.config import Config
from fastuda.data.reader import Task, read_task
from fastuda.errors import FastudaError
from fastuda.methods.registry import term_options
from fastuda.methods.term import TermOptions
from fastuda.models.backbone import feature_width, make_backbone
from fastuda.models.file import Model
from fastuda.models.fused_resnet import can_fuse
from fastuda.models.network import Network
from fastuda.training.launch import launched_processes
from fastuda.training.optimizer import resolve_optimizer


@dataclass(frozen=True)
class Job:
    config: Config
    options: dict[str, TermOptions]
    task: Task
    model: Model


def make_job(config: Config, module: nn.Module | None = None) -> Job:
    """`module` is the user's own backbone, if any."""
    options = term_options(config)
    processes = launched_processes()
    if config.batch_size % processes:
        raise FastudaError(
            f"--batch-size {config.batch_size} is global, so it must be a multiple of {processes} processes."
        )
    config = resolve_backends(config, processes, all(each.capturable for each in options.values()))
    task = read_task(config)

    torch.manual_seed(config.seed)
    backbone, preprocessing = make_backbone(
        config.backbone, config.image_size, config.pretrained, config.weights, module
    )
    if config.fuse_backbone:
        check_fusing(config, processes, can_fuse(backbone))
    network = Network(backbone, feature_width(backbone, config.image_size), len(task.classes.names))
    resolved = {
        "method": "+".join(config.term_names),
        "optimizer": resolve_optimizer(config.optimizer, backbone, config.freeze_backbone),
        "terms": {name: each.model_dump() for name, each in options.items()},
    }
    model = Model(network, config.backbone, preprocessing, task.classes)
    return Job(config.model_copy(update=resolved), options, task, model)
