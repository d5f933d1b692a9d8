"""Backbones: any timm model, a small built-in network, or the user's own module."""

from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from fastuda.models.preprocessing import Preprocessing, Size, sides
from fastuda.models.weights import load_weights
from fastuda.runtime.errors import FastudaError, unknown

SMALL = "small_cnn"
CUSTOM_BACKBONE = "custom"  # a module that the user passes in Python


def small_cnn() -> nn.Module:
    """Three convolutions, for images of about 16 to 64 px. It has no pretrained weights."""

    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    stages = [*block(3, 32), nn.MaxPool2d(2), *block(32, 64), nn.MaxPool2d(2), *block(64, 64)]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(2), nn.Flatten())


def make_backbone(
    name: str,
    image_size: Size,
    pretrained: bool = False,
    weights: Path | None = None,
    module: nn.Module | None = None,
    classes: int = 0,
) -> tuple[nn.Module, Preprocessing]:
    """A module from images to features, or to the logits of `classes`, and the normalisation that its weights need."""
    if weights and not weights.is_file():
        raise FastudaError(f"No such weights file: {weights}")
    if name == CUSTOM_BACKBONE and module is None:
        raise FastudaError("This run uses your own backbone. Pass that module as `backbone=` in Python.")
    if name == SMALL and module is None:
        module = small_cnn()
    if module is None:
        module = _timm_backbone(name, image_size, pretrained and not weights, classes)
    if weights:
        load_weights(module, name, weights)
    described = getattr(module, "pretrained_cfg", {})
    return module, Preprocessing(
        image_size, **{key: tuple(described[key]) for key in ("mean", "std") if key in described}
    )


def copy_of[Kind: nn.Module](module: Kind) -> Kind:
    # The older weight_norm keeps a computed tensor on its layer, which deepcopy refuses.
    kept = (value for layer in module.modules() for value in vars(layer).values() if isinstance(value, torch.Tensor))
    return deepcopy(module, {id(tensor): tensor.detach() for tensor in kept if not tensor.is_leaf})


def _timm_backbone(name: str, image_size: Size, pretrained: bool, classes: int) -> nn.Module:
    if not timm.is_model(name):
        raise unknown("backbone", name, [SMALL, *timm.list_models(), *timm.list_pretrained()])
    try:
        described = timm.get_pretrained_cfg(name)
    except RuntimeError:
        raise unknown("backbone", name, timm.list_pretrained()) from None
    size: dict[str, Any] = {"img_size": image_size} if described and described.fixed_input_size else {}
    try:
        module: nn.Module = timm.create_model(name, pretrained=pretrained, num_classes=classes, **size)
    except Exception as error:  # the hub's client raises many unrelated types
        advice = " Without a network, give --weights FILE." if pretrained else ""
        raise FastudaError(f"Cannot load {name}: {str(error).strip().partition(chr(10))[0]}{advice}") from error
    return module


@torch.no_grad()
def take_classifier(model: nn.Module, classes: int, image_size: Size) -> tuple[str, nn.Linear]:
    """Turn a classifier into a backbone, by taking out the linear layer that gives its logits. Returns that layer."""
    if (outputs := feature_width(model, image_size)) != classes:
        raise FastudaError(f"The classifier has {outputs:,} outputs, and --classes has {classes:,} names.")
    images = torch.randn(2, 3, *sides(image_size), generator=torch.Generator().manual_seed(0))
    expected = model(images)
    for name, layer in reversed(list(model.named_modules())):
        if name and isinstance(layer, nn.Linear) and layer.out_features == classes:
            model.set_submodule(name, nn.Identity())
            with suppress(RuntimeError):
                if torch.allclose(layer(model(images)).softmax(1), expected.softmax(1), atol=1e-4):
                    return name, layer
            model.set_submodule(name, layer)
    raise FastudaError("The classifier's output must come straight from an nn.Linear, with no softmax after it.")


@torch.no_grad()
def feature_width(backbone: nn.Module, image_size: Size) -> int:
    try:
        features = backbone.cpu().eval()(torch.zeros(2, 3, *sides(image_size)))
    except (RuntimeError, AssertionError) as error:
        raise FastudaError(f"The backbone cannot take {image_size} px images: {error}") from error
    if not isinstance(features, torch.Tensor) or features.ndim != 2:
        raise FastudaError("The backbone must map N x 3 x H x W images to N x D features. Pool and flatten its output.")
    return features.shape[1]
