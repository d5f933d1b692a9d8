"""Builds the engine for a job, giving each part only what it needs."""

import math
from typing import NamedTuple

import torch
from torch import nn

from fastuda.api.backends.picking import compiling_works, images_that_repay_compiling
from fastuda.api.data import extract_features, open_images
from fastuda.api.job import Job
from fastuda.api.surveying import Surveyor
from fastuda.data.task import LABELLED, SOURCE, TARGET
from fastuda.loaders.streams import Planner
from fastuda.memory.search import SEARCHES
from fastuda.methods.schedule import make_schedule
from fastuda.methods.stage import Stage
from fastuda.methods.term import Context
from fastuda.models.fused_resnet import can_fuse
from fastuda.models.network import Network
from fastuda.runtime.devices import keep_freed_memory
from fastuda.training.embedder import Embedder
from fastuda.training.engine import Engine, images_a_step
from fastuda.training.runner import Speedups
from fastuda.training.step import Step, StepSettings
from fastuda.training.team import Team


class Assembly(NamedTuple):
    stages: list[Stage]
    engine: Engine
    surveyor: Surveyor


def assemble(job: Job, team: Team) -> Assembly:
    config = job.config
    network = _on_device(job.model.network, team, bool(config.sync_batchnorm) and not config.freeze_backbone)
    if config.freeze_backbone:  # its loader gives features
        network = Network(nn.Identity(), network.head)
    images = open_images(job, team.device)

    context = Context(
        classes=network.head.classes,
        source_images=len(images.datasets[SOURCE].rows),
        target_images=len(images.datasets[TARGET].rows),
        labelled_images=len(images.datasets[LABELLED].rows),
        search=SEARCHES[config.knn],
        network=network,
        processes=team.size,
        starts_trained=config.starts_trained,
        **config.model_dump(include={"batch_size", "steps", "label_smoothing"}),
    )
    stages, modules = make_schedule(job.options, context, config.rebalance)
    streams = [stream for stage in stages for stream in stage.streams]
    loader = extract_features(job, images, streams) if config.freeze_backbone else images.loader
    team.wait()

    labelled = [name for name, dataset in images.datasets.items() if dataset.labels is not None]
    if config.fuse_backbone and not can_fuse(network.backbone):
        job.give_up("fuse_backbone", "the method has changed the backbone's layers, or hooked into them")
    settings = StepSettings(config.steps, config.optimizer, config.losses, bool(job.config.fuse_backbone))
    step = Step(team, network, modules, loader.render, labelled, settings)
    planner = Planner(
        images.datasets, config.batch_size, config.image_size, config.augment, config.seed, team.rank, team.size
    )
    speedups = Speedups(_compile_from_images(job, stages, team), bool(config.cuda_graphs), job.give_up)
    surveyor = Surveyor(images, Embedder(step, loader), job.heritage, context.search)
    return Assembly(stages, Engine(step, planner, loader, speedups), surveyor)


def _on_device(network: Network, team: Team, synchronised: bool) -> Network:
    if team.device.type == "cuda":
        torch.backends.cudnn.benchmark = True
        if team.size > 1 and synchronised:
            from timm.layers import convert_sync_batchnorm

            network.backbone = convert_sync_batchnorm(network.backbone)
    elif team.device.type == "cpu":
        keep_freed_memory()
    network.to(team.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network


def _compile_from_images(job: Job, stages: list[Stage], team: Team) -> float:
    """Settles `compile=auto`, which needs the stages' lengths."""
    config, least = job.config, 0.0
    if config.compile == "auto":
        batches = {stage: images_a_step(stage, config.batch_size // team.size) for stage in stages}
        least = images_that_repay_compiling(job.model.network.backbone, config, max(batches.values()), team.device)
        repays = any(len(stage.steps) * batch >= least for stage, batch in batches.items())
        job.change("compile", repays and compiling_works(config.device))
    return least if job.config.compile else math.inf
