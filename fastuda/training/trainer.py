"""Assembles a job's step, and runs it phase by phase."""

from collections.abc import Generator, Mapping
from contextlib import closing
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from torch import Tensor
from torch.nn.functional import normalize

from fastuda.backends import DTYPES, autocast, keep_freed_memory
from fastuda.console import progress, say
from fastuda.data.index import Integers
from fastuda.memory.search import SEARCHES
from fastuda.methods.registry import known_terms
from fastuda.methods.term import Context, Embeddings, Survey, Term
from fastuda.models.network import EMBEDDING
from fastuda.pipelines.loader import Inputs, to_device
from fastuda.pipelines.plan import Planner, center_plan
from fastuda.pipelines.rebalance import balanced_pool
from fastuda.training.feed import extract_features, open_feed
from fastuda.training.job import Job
from fastuda.training.peers import wait_for_all
from fastuda.training.picking import compiling_works, images_that_repay_compiling
from fastuda.training.replay import EAGER_STEPS
from fastuda.training.runner import Runner
from fastuda.training.step import Step, Values, views_needed


class Phase(NamedTuple):
    """A stretch of steps with the same active terms. `starting` are those that begin with it."""

    steps: range
    terms: tuple[Term, ...]
    starting: tuple[Term, ...]


class Trainer:
    def __init__(self, job: Job, accelerator: Accelerator) -> None:
        self.job, self.accelerator = job, accelerator
        config, device, network = job.config, accelerator.device, job.model.network
        if device.type == "cuda":
            torch.backends.cudnn.benchmark = True
            if accelerator.num_processes > 1 and config.sync_batchnorm and not config.freeze_backbone:
                from timm.layers import convert_sync_batchnorm

                network.backbone = convert_sync_batchnorm(network.backbone)
        elif device.type == "cpu":
            keep_freed_memory()
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        self.feed = feed = open_feed(job, device)
        sizes = (len(job.task.classes.names), len(feed.source_rows), len(feed.target_rows), config.batch_size)
        context = Context(*sizes, SEARCHES[config.knn], accelerator.num_processes)
        self.terms = [known_terms()[name](options, context) for name, options in job.options.items()]
        self.loader = extract_features(job, feed, views_needed(self.terms)) if config.freeze_backbone else feed.loader
        wait_for_all()
        self.step = Step(config, accelerator, network, self.terms, self.loader)
        shape = (config.batch_size, config.image_size, config.augment, config.seed)
        share = (accelerator.process_index, accelerator.num_processes)
        self.planner = Planner(feed.source_rows, feed.target_rows, *shape, *share)
        # Filled when adaptation starts, if `rebalance` is on.
        self.warm_up_predictions = torch.full((len(feed.target_rows),), -1)
        self.compile_from_images = 0.0
        if config.compile == "auto":
            batch = views_needed(self.terms) * config.batch_size // accelerator.num_processes
            self.compile_from_images = images_that_repay_compiling(network.backbone, config, batch, device)
            repays = any(self._repays_compiling(phase, phase.steps) for phase in self.phases())
            job.change("compile", repays and compiling_works(config.device))

    def _repays_compiling(self, phase: Phase, steps: range) -> bool:
        images = len(steps) * views_needed(phase.terms) * self.job.config.batch_size
        return bool(images / self.accelerator.num_processes >= self.compile_from_images)

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint holds."""
        return self.step.state() | {"plan.warm_up_predictions": self.warm_up_predictions}

    def restore(self, tensors: Mapping[str, Tensor], scaler: dict[str, Any]) -> None:
        self.step.restore(tensors, scaler)
        self.warm_up_predictions.copy_(tensors["plan.warm_up_predictions"])

    def setup_steps(self) -> int:
        """The first steps of a phase also compile, search for cuDNN's algorithms and capture."""
        return EAGER_STEPS + 1 if self.job.config.cuda_graphs else 1

    def phases(self) -> list[Phase]:
        steps = self.job.config.steps
        starts = {term: min(round(term.options.start * steps), steps - 1) for term in self.terms}
        return [
            Phase(
                range(first, stop),
                tuple(term for term in self.terms if starts[term] <= first),
                tuple(term for term in self.terms if starts[term] == first),
            )
            for first, stop in pairwise(sorted({0, steps, *starts.values()}))
        ]

    def begin(self, phase: Phase) -> Embeddings | None:
        """Start a phase's new terms. At the end of the warm-up, returns the target as it looks before adaptation."""
        survey = self.survey()
        for term in phase.starting:
            term.begin(survey)
        if phase.steps.start == 0 or phase.starting != phase.terms:
            return None
        if self.job.config.rebalance:
            self.warm_up_predictions.copy_(survey.target().p.argmax(1))
        return survey.target()

    def load(self, phase: Phase, step: int) -> Inputs:
        source, target, plan = self.planner.step(step, views_needed(phase.terms))
        labels = self.feed.labels[self.feed.source_rows[source]]
        return self.loader.load(plan) | {"batch": self.loader.stage(np.stack([labels, source, target]))}

    def run(self, phase: Phase, steps: range) -> Generator[Values, None, None]:
        """Take `steps` of a phase, yielding each one's values as tensors on the device."""
        config = self.job.config
        compiled = bool(config.compile) and self._repays_compiling(phase, steps)
        runner = Runner(self.step, phase.terms, compiled, bool(config.cuda_graphs), self.job.give_up)
        if self.warm_up_predictions[0] >= 0:
            pool = balanced_pool(self.warm_up_predictions.numpy(), len(self.job.task.classes.names))
            self.planner = self.planner._replace(target_pool=pool)
            if pool is not None:
                say("The target's predicted classes are lopsided, so its batches are drawn evenly from them.")
        self.step.trained.train()
        with closing(self.loader.ahead(partial(self.load, phase), steps)) as batches:
            for number, inputs in zip(steps, batches, strict=True):
                # Dropout too is a function of the seed and the step, so a resumed run needs no generator state.
                yield runner(inputs, hash((config.seed, number, self.accelerator.process_index)))

    def survey(self) -> Survey:
        precision = self.job.config.precision
        return Survey(
            cache(lambda: self.embed(self.feed.source_rows, precision, keep_p=False).z),
            cache(lambda: self.embed(self.feed.target_rows, precision)),
        )

    @torch.no_grad()
    def embed(self, rows: Integers, precision: str = "fp32", keep_p: bool = True) -> Embeddings:
        """The centre views of `rows` in eval mode. The processes share the batches, and each row is computed once."""
        accelerator, config, dtype = self.accelerator, self.job.config, DTYPES[precision]
        device = accelerator.device
        self.step.trained.eval()
        wait_for_all()
        broadcast(self.step.guard.statistics)  # they differ between processes unless BatchNorm is synchronised
        size = 1024 if config.freeze_backbone else 256 if device.type == "cuda" else 32
        starts = range(0, len(rows), size)[accelerator.process_index :: accelerator.num_processes]
        z = torch.zeros(len(rows), EMBEDDING, device=device)
        p = torch.zeros(len(rows), len(self.job.task.classes.names) if keep_p else 0, device=device)

        def load(start: int) -> Inputs:
            return self.loader.load(center_plan(rows[start : start + size], config.image_size))

        with (
            progress("Embedding", len(starts), "batches") as advance,
            closing(self.loader.ahead(load, starts)) as batches,
        ):
            for start, inputs in zip(starts, batches, strict=True):
                with autocast(device, dtype):
                    features: Tensor = self.step.backbone(self.loader.render(to_device(inputs, device), dtype))
                view = self.job.model.network.head(features)
                z[start : start + size] = normalize(view.z, dim=1)
                p[start : start + size] = view.p[:, : p.shape[1]]
                advance(1)
        if accelerator.num_processes > 1:
            wait_for_all()
            z, p = accelerator.reduce([z, p], "sum")
        return Embeddings(z, p)
