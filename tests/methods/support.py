"""What a term is given, at toy size."""

import torch
from torch import nn

from fastuda.memory.search import torch_search
from fastuda.methods import Context, Outputs, Survey
from fastuda.models.network import Head, Network

B, SOURCES, TARGETS, T = 12, 30, 20, 0.3


def context(classes, **more):
    return Context(classes, SOURCES, TARGETS, B, torch_search, Network(nn.Identity(), Head(5, classes)), 100, **more)


def outputs(views, labels, source_index, target_index):
    index = {"source": source_index, "weak": target_index, "strong": target_index}
    return Outputs(dict(zip(index, views, strict=True)), index, {"source": labels}, torch.tensor(T).to(labels.device))


def survey(source_z, target, source_labels=None):
    return Survey(lambda: source_z, lambda: target, source_labels)
