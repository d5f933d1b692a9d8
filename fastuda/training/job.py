"""Everything that can be checked before work starts, and `auto` resolved."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fastuda.backends import Needs, check_fusing, choices_on, device_choices, require
from fastuda.config import Config
from fastuda.data.images import stored_size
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
from fastuda.training.picking import automatic_settings, give_way, pick_backends


@dataclass
class Job:
    """`automatic` names the settings that were left to `auto`. `config` follows when one of them gives way."""

    config: Config
    automatic: frozenset[str]
    options: dict[str, TermOptions]
    task: Task
    model: Model

    def change(self, setting: str, value: object) -> None:
        self.config = self.config.model_copy(update={setting: value})

    def give_up(self, setting: str, cause: str) -> None:
        give_way(setting, True, cause, [False] if setting in self.automatic else [])
        self.change(setting, False)


def make_job(config: Config, module: nn.Module | None = None, earlier: Mapping[str, Any] | None = None) -> Job:
    """`module` is the user's own backbone, and `earlier` the settings of the run that is being resumed."""
    options = term_options(config)
    processes = launched_processes()
    if config.batch_size % processes:
        raise FastudaError(
            f"--batch-size {config.batch_size} is global, so it must be a multiple of {processes} processes."
        )
    needs = Needs(processes, all(each.capturable for each in options.values()))
    choices_on(
        device_choices(config.device, processes)[0], config, needs
    )  # refuses what cannot be had, before any work
    for tracker in config.trackers:
        require(tracker)
    task = read_task(config)

    torch.manual_seed(config.seed)
    backbone, preprocessing = make_backbone(
        config.backbone, config.image_size, config.pretrained, config.weights, module
    )
    network = Network(backbone, feature_width(backbone, config.image_size), len(task.classes.names))
    images = len(task.source) + len(task.target) + len(task.test or ())
    needs = needs._replace(pixel_bytes=3 * stored_size(config.image_size) ** 2 * images)
    automatic, config = automatic_settings(config), pick_backends(config, needs, earlier or {})
    if config.fuse_backbone:
        check_fusing(config, processes, can_fuse(backbone))
    resolved = {
        "method": "+".join(config.term_names),
        "optimizer": resolve_optimizer(config.optimizer, backbone, config.freeze_backbone),
        "terms": {name: each.model_dump() for name, each in options.items()},
    }
    model = Model(network, config.backbone, preprocessing, task.classes)
    return Job(config.model_copy(update=resolved), automatic, options, task, model)
