"""Everything that can be checked before work starts, and `auto` resolved."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from fastuda.api.backends.choices import Needs, check_fusing, choices_on
from fastuda.api.backends.picking import automatic_settings, give_way, pick_backends
from fastuda.data.cache import fingerprint
from fastuda.data.index import UNLABELLED
from fastuda.data.ranges import Range
from fastuda.data.task import Task
from fastuda.methods.term import TermOptions
from fastuda.models.backbone import CUSTOM_BACKBONE, SMALL, feature_width, make_backbone
from fastuda.models.fused_resnet import can_fuse
from fastuda.models.network import Head, Network
from fastuda.models.preprocessing import stored_size
from fastuda.recipes.settings import Config
from fastuda.runs.files import STATE_VERSION
from fastuda.runs.identity import SCORED_COUNTS, SCORED_LABELS, WEIGHTS, Asked
from fastuda.runs.model import Model
from fastuda.runtime.devices import device_choices
from fastuda.runtime.errors import FastudaError
from fastuda.runtime.libraries import require
from fastuda.runtime.sections import flatten
from fastuda.training.optimizer import resolve_optimizer
from fastuda.training.team import launched_processes


@dataclass
class Job:
    """`automatic` names the settings that were left to `auto`. `config` follows when one of them gives way."""

    config: Config
    automatic: frozenset[str]
    options: dict[str, TermOptions]
    task: Task
    ranges: list[Range | None]
    model: Model
    inputs: dict[str, str]  # a description of each, which tells this run from another
    begun_in: int

    @property
    def asked(self) -> Asked:
        return Asked(flatten(self.config.settings()), self.inputs, self.automatic)

    def change(self, setting: str, value: object) -> None:
        self.config = self.config.model_copy(update={setting: value})

    def give_up(self, setting: str, cause: str) -> None:
        give_way(setting, True, cause, [False] if setting in self.automatic else [])
        self.change(setting, False)

    def pick_backends(self, earlier: Mapping[str, Any]) -> None:
        """`earlier` has the settings of the run that is being resumed."""
        images = sum(len(each.paths) for each in self.task.files)
        needs = _needs(self.options)._replace(pixel_bytes=3 * math.prod(stored_size(self.config.image_size)) * images)
        self.config = pick_backends(self.config, needs, earlier)
        if self.config.fuse_backbone:
            check_fusing(self.config, needs.processes, can_fuse(self.model.network.backbone))


def _needs(options: Mapping[str, TermOptions]) -> Needs:
    return Needs(launched_processes(), all(each.capturable for each in options.values()))


def check_settings(config: Config) -> None:
    """Refuse what cannot be had here, before any work."""
    needs = _needs(config.term_options())
    if config.batch_size % needs.processes:
        raise FastudaError(
            f"--batch-size {config.batch_size} is global, so it must be a multiple of {needs.processes} processes."
        )
    choices_on(device_choices(config.device, needs.processes)[0], config, needs)
    for tracker in config.trackers:
        require(tracker)


def draft_job(config: Config, module: nn.Module | None = None, begun_in: int = STATE_VERSION) -> Job:
    """A job whose back ends are still to be picked. `module` is the user's own backbone, if any."""
    options, task = config.term_options(), config.read_task()
    torch.manual_seed(config.seed)
    backbone, preprocessing = make_backbone(
        config.backbone, config.image_size, config.pretrained, config.weights, module
    )
    network = Network(backbone, Head(feature_width(backbone, config.image_size), len(task.classes.names)))
    resolved = {
        "method": "+".join(config.term_names),
        "optimizer": resolve_optimizer(config.optimizer, backbone, config.freeze_backbone),
        "terms": {name: each.model_dump() for name, each in options.items()},
    }
    ranges: list[Range | None] = [None] * len(task.files)
    stored = None
    if begun_in > 1:
        ranges = task.ranges(config.pixel_range and Range(*config.pixel_range))
        stored = {role: found for role, found in (("target", ranges[1]), ("source", ranges[0])) if found}
    model = Model(network, config.backbone, preprocessing, task.classes, stored)
    inputs = _describe_data(task) | {WEIGHTS: _describe_weights(config, backbone)}
    return Job(
        config.model_copy(update=resolved), automatic_settings(config), options, task, ranges, model, inputs, begun_in
    )


def make_job(config: Config, module: nn.Module | None = None) -> Job:
    check_settings(config)
    job = draft_job(config, module)
    job.pick_backends({})
    return job


def _describe_data(task: Task) -> dict[str, str]:
    described = {
        f"{role} images": f"{len(files.paths)} files with hash {files.content}"
        for role, files in zip(("source", "target", "test"), task.files, strict=False)
    }
    names, labels = task.classes.names, task.source.labels[task.files[0].order]
    described |= {"source labels": f"{len(names)} classes with hash {fingerprint(names, labels)}"}
    described |= {SCORED_LABELS: "none", SCORED_COUNTS: "[]"}
    if task.truth:
        scored = task.files[-1]
        truth = task.truth.labels[scored.order]
        described[SCORED_LABELS] = f"hash {fingerprint(task.truth.names, truth[np.lexsort((truth, scored.digests))])}"
        described[SCORED_COUNTS] = str(np.unique_counts(truth[truth != UNLABELLED]).counts.tolist())
    return described


def _describe_weights(config: Config, backbone: nn.Module) -> str:
    """Random weights, and those of a module that is trained in place, give way to a checkpoint's."""
    downloaded = config.pretrained and config.backbone not in (CUSTOM_BACKBONE, SMALL)
    if not (config.freeze_backbone or config.weights or downloaded):
        return "none"
    tensors = (tensor for tensor in backbone.state_dict().values() if isinstance(tensor, torch.Tensor))
    return f"hash {fingerprint(*(tensor.reshape(-1).view(torch.uint8).numpy() for tensor in tensors))}"
