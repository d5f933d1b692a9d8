"""What a run starts from: a backbone alone, a finished run, or the user's own classifier."""

from typing import NamedTuple

import torch
from torch import nn

from fastuda.data.classes import Classes
from fastuda.methods.fitting.examples import Examples
from fastuda.methods.registry import AUTO
from fastuda.models.backbone import CUSTOM_BACKBONE, copy_of, make_backbone, take_classifier
from fastuda.models.fitted_heads import Affine, NeighbourHead
from fastuda.models.network import Head
from fastuda.models.preprocessing import Preprocessing
from fastuda.recipes.settings import Config
from fastuda.runs import files
from fastuda.runs.folder import RunFolder
from fastuda.runtime.errors import FastudaError


class Heritage(NamedTuple):
    """What stands in for source images: the features of some, or else a classifier of the backbone's features."""

    source: Examples | None = None
    classifier: Affine | None = None

    def only(self, classes: list[int]) -> "Heritage":
        source, classifier = self
        if source:
            source = source.taking(torch.isin(source.labels, kept := torch.tensor(classes)))
            source = source._replace(labels=torch.searchsorted(kept, source.labels))
        return Heritage(source, classifier and Affine.of(classifier.weight[:, classes], classifier.bias[classes]))


class Start(NamedTuple):
    """`classes` are those of the `head` and the `heritage`."""

    backbone: nn.Module
    preprocessing: Preprocessing
    classes: Classes | None = None
    head: nn.Module | None = None
    heritage: Heritage = Heritage()
    classifier_layer: str | None = None


def trained_start(config: Config, module: nn.Module | None) -> Start | None:
    if (config.classes or not config.source) and config.term_names != [AUTO]:
        reason = "keep a classifier" if config.classes else "adapt without source images"
        raise FastudaError(f"Only --method auto can {reason}.")
    if config.init:
        return _from_run(config, RunFolder(config.init), module)
    return _from_classifier(config, config.classes, module) if config.classes else None


def _from_run(config: Config, run: RunFolder, module: nn.Module | None) -> Start:
    if config.weights or config.classes:
        raise FastudaError("--init brings its own weights and classes. Leave out --weights and --classes.")
    run.check_trained()
    model = run.model(module)
    for key, own in (("backbone", model.backbone_name), ("image_size", model.preprocessing.image_size)):
        if getattr(config, key) != own:
            raise FastudaError(f"The {key} of {run.path} is {own}, and --init cannot change it.")
    head, heritage = model.network.head, Heritage()
    if not config.source:
        heritage = Heritage(source) if (source := run.source_sample()) else Heritage(classifier=_affine(head, run))
    return Start(model.network.backbone, model.preprocessing, model.classes, head, heritage, model.classifier_layer)


@torch.no_grad()
def _affine(head: nn.Module, run: RunFolder) -> Affine:
    if isinstance(head, NeighbourHead) and head.inherited.weight.any():
        return head.inherited
    if not isinstance(head, Head):
        raise FastudaError(f"{run.path} lacks {files.SOURCE}, which stands in for the source images. Give --source.")
    bias = head(torch.zeros(1, head.width)).logits[0]
    return Affine.of(head(torch.eye(head.width)).logits - bias, bias)


def _from_classifier(config: Config, names: tuple[str, ...], module: nn.Module | None) -> Start:
    if len(set(names)) < max(len(names), 2):
        raise FastudaError("--classes needs two names or more, all different, in the order of the model's outputs.")
    if config.backbone != CUSTOM_BACKBONE and not config.weights:
        raise FastudaError("--classes names the outputs of your own classifier. Give it as --backbone and --weights.")
    own = None if module is None else copy_of(module)
    model, preprocessing = make_backbone(config.backbone, config.image_size, False, config.weights, own, len(names))
    name, layer = take_classifier(model, len(names), config.image_size)
    classifier = Affine.of(layer.weight.T, torch.zeros(len(names)) if layer.bias is None else layer.bias)
    return Start(model, preprocessing, Classes(names), None, Heritage(classifier=classifier), name)
