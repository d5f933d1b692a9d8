"""The usual and the tuned PyTorch loop. As a command, it trains to the end and writes its accuracy on the way.

Both have fastuda's network, views, schedule and eager loss formulas, the Gram form of the instance loss included.
"""

import json
import time
from functools import cache
from itertools import islice
from pathlib import Path

import checkout  # noqa: F401
import torch
import typer
from baselines import total_loss
from plain_data import Domain
from torch import Tensor
from torch.nn.functional import normalize

from fastuda import losses
from fastuda.api.job import Job, draft_job
from fastuda.cli import options
from fastuda.memory.search import torch_search
from fastuda.methods import Context, Embeddings, Survey, Term
from fastuda.methods.registry import known_terms
from fastuda.recipes.settings import make_config
from fastuda.runtime.devices import DTYPES, autocast, device_choices, precision_choices

COMPILE_FROM_STEPS = 10_000  # a shorter run does not repay it
SOURCE_VIEWS, TARGET_VIEWS = ["weak"], ["weak", "strong"]
POINTS = 8


class PlainLoop:
    def __init__(self, job: Job, tuned: bool) -> None:
        config, task, self.tuned = job.config, job.task, tuned
        self.device = device = torch.device(device_choices(config.device)[0])
        self.dtype = DTYPES[precision_choices(config.precision, device.type)[0] if tuned else "fp32"]
        torch.backends.cudnn.benchmark = True
        layout = torch.channels_last if tuned else torch.contiguous_format
        self.network = network = job.model.network.to(device, memory_format=layout).train()
        compiles = tuned and device.type == "cuda" and config.steps >= COMPILE_FROM_STEPS
        self.backbone = torch.compile(network.backbone, dynamic=False) if compiles else network.backbone

        self.batch = config.batch_size
        sizes = (len(task.classes.names), len(task.source), len(task.target), self.batch)
        context = Context(*sizes, torch_search, network, config.steps)
        self.terms = [known_terms()[name](each, context).to(device) for name, each in job.options.items()]
        chosen = config.optimizer
        rates = {network.backbone: chosen.lr * chosen.backbone_lr_scale, network.head: chosen.lr}
        groups = [{"params": part.parameters(), "lr": rate} for part, rate in rates.items()]
        shared = {"weight_decay": chosen.weight_decay, "fused": tuned or None}
        self.optimizer = (
            torch.optim.SGD(groups, momentum=chosen.momentum, nesterov=True, **shared)
            if chosen.name == "sgd"
            else torch.optim.AdamW(groups, **shared)
        )
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: (1 + 10 * step / config.steps) ** -0.75
        )
        self.source, self.target = (
            Domain(index, job.model.preprocessing, device, tuned) for index in (task.source, task.target)
        )
        self.batches = self.source.endless(SOURCE_VIEWS, self.batch), self.target.endless(TARGET_VIEWS, self.batch)

    def step(self, terms: list[Term]) -> None:
        """Without `terms`, it takes source images alone."""
        drawn = [next(batches) for batches in self.batches[: 2 if terms else 1]]
        with autocast(self.device, self.dtype):
            features = self.backbone(self.source.on_device([view for each in drawn for view in each[2:]]))
        labels, source, target = (
            each.to(self.device, non_blocking=self.tuned) for each in (drawn[0][1], drawn[0][0], drawn[-1][0])
        )
        with losses.use("torch"):
            loss = total_loss(terms, self.network.head(features).split(self.batch), labels, source, target)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        if not self.tuned:
            loss.item()

    def loader_seconds(self, batches: int) -> float:
        """The processor time for a step's views."""
        started = time.process_time()
        pairs = zip(
            self.source.endless(SOURCE_VIEWS, self.batch, 0),
            self.target.endless(TARGET_VIEWS, self.batch, 0),
            strict=True,
        )
        for source, target in islice(pairs, batches):
            torch.cat([source[2], *target[2:]])
        return (time.process_time() - started) / batches

    @torch.no_grad()
    def embed(self, domain: Domain) -> Embeddings:
        self.network.eval()
        views = []
        for _, _, images in domain.loader(["centre"], self.batch):
            with autocast(self.device, self.dtype):
                features = self.network.backbone(domain.on_device([images]))
            views.append(self.network.head(features))
        self.network.train()
        return Embeddings(
            normalize(torch.cat([view.z for view in views]), dim=1), torch.cat([view.p for view in views])
        )

    def survey(self) -> Survey:
        labels = torch.as_tensor(self.source.index.labels)
        return Survey(cache(lambda: self.embed(self.source).z), cache(lambda: self.embed(self.target)), labels)


def accuracy(p: Tensor, job: Job) -> float:
    return 100 * float((p.argmax(1).cpu().numpy() == job.task.truth.labels).mean())


def main(out: Path, tuned: bool = False, overrides: options.Overrides = None) -> None:
    """OUT gets rows of the time and the accuracy. Each row's time leaves out the evaluations before its own."""
    job = draft_job(make_config(options.settings(overrides)))
    loop, steps, rows, paused = PlainLoop(job, tuned), job.config.steps, [], 0.0
    for step in range(steps):
        survey = loop.survey()
        for term in (term for term in loop.terms if term.first_step == step):
            term.begin(survey)
        loop.step([term for term in loop.terms if term.first_step <= step])
        if (step + 1) * POINTS // steps > step * POINTS // steps:
            float(next(loop.network.parameters()).detach().sum())  # waits for the device
            before, found = time.time(), accuracy(loop.embed(loop.target).p, job)
            rows.append([time.time() - paused, found])
            paused += time.time() - before
    out.write_text(json.dumps(rows))


if __name__ == "__main__":
    typer.run(main)
