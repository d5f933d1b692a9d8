"""The uneven-target benchmark's tasks as frozen features, which come from fastuda's own cache."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import checkout  # noqa: F401
import torch
from regimes import Task
from torch import Tensor

from fastuda.api.assembly import assemble
from fastuda.api.job import make_job
from fastuda.data.index import UNLABELLED
from fastuda.data.readers import read_index
from fastuda.memory.graph import in_portions
from fastuda.memory.search import torch_search
from fastuda.methods.fitting.examples import Examples
from fastuda.methods.fitting.neighbours import Problem
from fastuda.methods.fitting.probe import centre_and_spread, logistic_regression
from fastuda.models.fitted_heads import Affine
from fastuda.recipes.settings import make_config
from fastuda.training.team import Team

BACKBONES = {"DINOv2-small": "vit_small_patch14_dinov2.lvd142m", "ResNet-50": "resnet50.tv_in1k"}
SEARCH = in_portions(torch_search, torch.device("cpu"))


@cache
def domain(folder: Path, backbone: str) -> Examples:
    settings = {"source": folder, "target": read_index(folder).paths[0], "backbone": BACKBONES[backbone]}
    job = make_job(make_config(settings | {"freeze_backbone": True}))
    return assemble(job, Team(job.config.device, job.config.precision)).surveyor.source()


@dataclass(frozen=True)
class Case:
    """`truth` is for scoring only."""

    problem: Problem
    truth: Tensor

    def accuracy(self, labels: Tensor, rows: Tensor | None = None) -> float:
        """On the images of known classes, among `rows` if given."""
        counted = self.truth != UNLABELLED if rows is None else (self.truth != UNLABELLED) & rows
        return 100 * float((labels == self.truth)[counted].double().mean())

    def changed(self, **fields: object) -> Problem:
        return replace(self.problem, **fields)

    def with_only_a_classifier(self) -> Problem:
        """As if the user had trained a linear layer on the source, and then deleted the images."""
        source = self.problem.source
        centre, spread = centre_and_spread(source.features)
        weight, bias = logistic_regression(source._replace(features=(source.features - centre) / spread))
        return self.changed(source=None, classifier=Affine.of(weight / spread, bias - centre @ weight / spread))


def make_case(task: Task, source: Examples, target: Examples, strangers: Tensor | None = None) -> Case:
    chosen = task.select(source.labels.numpy(), target.labels.numpy())
    examples = Examples.of(source.features[chosen.source_rows], torch.from_numpy(chosen.source_labels))
    features, truth = target.features[chosen.target_rows], torch.from_numpy(chosen.target_labels)
    if strangers is not None:
        order = torch.from_numpy(task.generator().permutation(len(features) + len(strangers)))
        features = torch.cat([features, strangers])[order]
        truth = torch.cat([truth, torch.full((len(strangers),), UNLABELLED)])[order]
    return Case(Problem(int(examples.labels.max()) + 1, features, SEARCH, examples), truth)


def load(task: Task, data: Path, backbone: str) -> Case:
    strangers = domain(data / task.strangers, backbone).features if task.strangers else None
    return make_case(task, domain(data / task.source, backbone), domain(data / task.target, backbone), strangers)
