"""Everything that can be checked before work starts, and `auto` resolved."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from fastuda.api.backends.choices import Needs, choices_on
from fastuda.api.backends.picking import automatic_settings, give_way, pick_backends
from fastuda.api.start import Heritage, Start, trained_start
from fastuda.data.cache import fingerprint
from fastuda.data.classes import Classes
from fastuda.data.index import UNLABELLED
from fastuda.data.ranges import Range
from fastuda.data.task import LABELLED, SOURCE, TARGET, Task
from fastuda.methods.auto import steps_for
from fastuda.methods.registry import SOURCE_ONLY, head_kind
from fastuda.methods.term import TermOptions
from fastuda.models.backbone import feature_width, make_backbone
from fastuda.models.fitted_heads import NeighbourHead, ProbeHead
from fastuda.models.fused_resnet import can_fuse
from fastuda.models.network import Network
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
    ranges: dict[str, Range | None]
    model: Model
    heritage: Heritage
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
        images = sum(len(each.paths) for each in self.task.files.values())
        needs = _needs(self.options)._replace(
            pixel_bytes=3 * math.prod(stored_size(self.config.image_size)) * images,
            plain_resnet=can_fuse(self.model.network.backbone),
        )
        self.config = pick_backends(self.config, needs, earlier)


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
    options, start = config.term_options(), trained_start(config, module)
    task = config.read_task(start.classes if start and (config.classes or not config.source) else None)
    torch.manual_seed(config.seed)
    start = start or Start(
        *make_backbone(config.backbone, config.image_size, config.pretrained, config.weights, module)
    )
    network = Network(start.backbone, _head(config, start, task.classes, begun_in))
    heritage = start.heritage
    if start.classes and any(heritage):
        heritage = heritage.only([start.classes.names.index(name) for name in task.classes.names])
    fitted = isinstance(network.head, NeighbourHead)  # whose gradients have no scale that suits every backbone
    if fitted and config.starts_trained and not config.freeze_backbone:
        config = config.with_defaults(steps=steps_for(len(task.target), config.batch_size))
    resolved = {
        "method": "+".join(config.term_names),
        "optimizer": resolve_optimizer(config.optimizer, start.backbone, config.freeze_backbone, fitted),
        "terms": {name: each.model_dump(exclude_none=True) for name, each in options.items()},
        "target_classes": config.target_classes and task.classes.names,
    }
    ranges: dict[str, Range | None] = dict.fromkeys(task.files)
    stored = None
    if begun_in > 1:
        ranges = task.ranges(config.pixel_range and Range(*config.pixel_range))
        stored = {role: found for role in (TARGET, SOURCE) if (found := ranges.get(role))}
    model = Model(network, config.backbone, start.preprocessing, task.classes, stored, start.classifier_layer)
    inputs = _describe_data(task) | {WEIGHTS: _describe_weights(config, start.backbone)}
    if start.classes:
        tensors = [*(heritage.source or ()), *(heritage.classifier or start.head or nn.Module()).state_dict().values()]
        inputs["weights of the head that it starts from"] = _hash(tensors)
    automatic = automatic_settings(config)
    return Job(config.model_copy(update=resolved), automatic, options, task, ranges, model, heritage, inputs, begun_in)


def _head(config: Config, start: Start, classes: Classes, begun_in: int) -> nn.Module:
    probes = config.takes_no_steps and config.term_names == [SOURCE_ONLY] and begun_in > 1
    kind = ProbeHead if probes else head_kind(config.method)
    if isinstance(start.head, kind) and start.classes and start.classes.names == classes.names:
        return start.head
    return kind(feature_width(start.backbone, config.image_size), len(classes.names))


def make_job(config: Config, module: nn.Module | None = None) -> Job:
    check_settings(config)
    job = draft_job(config, module)
    job.pick_backends({})
    return job


def _describe_data(task: Task) -> dict[str, str]:
    described = {
        f"{role} images": f"{len(files.paths)} files with hash {files.content}" for role, files in task.files.items()
    }
    names = task.classes.names
    described["source labels"] = f"{len(names)} classes with hash {fingerprint(names, task.labels(SOURCE))}"
    if task.origins is not None:
        sizes = np.bincount(task.origins)[task.origins]
        described["sizes of the sources"] = f"hash {fingerprint(sizes[task.files[SOURCE].order])}"
    if task.labelled:
        described["target labels"] = f"hash {fingerprint(task.labels(LABELLED))}"
    described |= {SCORED_LABELS: "none", SCORED_COUNTS: "[]"}
    if task.truth:
        scored = task.files[task.scored]
        truth = task.truth.labels[scored.order]
        described[SCORED_LABELS] = f"hash {fingerprint(task.truth.names, truth[np.lexsort((truth, scored.digests))])}"
        described[SCORED_COUNTS] = str(np.unique_counts(truth[truth != UNLABELLED]).counts.tolist())
    return described


def _describe_weights(config: Config, backbone: nn.Module) -> str:
    """Random weights, and those of a module that is trained in place, give way to a checkpoint's."""
    return _hash(backbone.state_dict().values()) if config.freeze_backbone or config.starts_trained else "none"


def _hash(values: Iterable[object]) -> str:
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return f"hash {fingerprint(*(tensor.reshape(-1).view(torch.uint8).numpy() for tensor in tensors))}"
