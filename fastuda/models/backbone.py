"""Backbones: any timm model, a small built-in network, or the user's own module."""

import pickle
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from torch import nn

from fastuda.config import CUSTOM_BACKBONE
from fastuda.errors import FastudaError, some, unknown
from fastuda.models.preprocessing import Preprocessing

SMALL = "small_cnn"


def small_cnn() -> nn.Module:
    """Three convolutions, for images of about 16 to 64 px. It has no pretrained weights."""

    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    stages = [*block(3, 32), nn.MaxPool2d(2), *block(32, 64), nn.MaxPool2d(2), *block(64, 64)]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(2), nn.Flatten())


def make_backbone(
    name: str, image_size: int, pretrained: bool = False, weights: Path | None = None, module: nn.Module | None = None
) -> tuple[nn.Module, Preprocessing]:
    """A module from images to feature vectors, with the normalisation that its weights were trained on."""
    if weights and not weights.is_file():
        raise FastudaError(f"No such weights file: {weights}")
    if name == CUSTOM_BACKBONE and module is None:
        raise FastudaError("This run uses your own backbone. Pass that module as `backbone=` in Python.")
    if name == SMALL:
        module = small_cnn()
    if module is None:
        module = _timm_backbone(name, image_size, pretrained and not weights)
    if weights:
        _load_weights(module, name, weights)
    described = getattr(module, "pretrained_cfg", {})
    return module, Preprocessing(
        image_size, **{key: tuple(described[key]) for key in ("mean", "std") if key in described}
    )


def _timm_backbone(name: str, image_size: int, pretrained: bool) -> nn.Module:
    if not timm.is_model(name):
        raise unknown("backbone", name, [SMALL, *timm.list_models(), *timm.list_pretrained()])
    try:
        described = timm.get_pretrained_cfg(name)
    except RuntimeError:
        raise unknown("backbone", name, timm.list_pretrained()) from None
    size: dict[str, Any] = {"img_size": image_size} if described and described.fixed_input_size else {}
    try:
        module: nn.Module = timm.create_model(name, pretrained=pretrained, num_classes=0, **size)
    except Exception as error:  # the hub's client raises many unrelated types
        advice = " Without a network, give --weights FILE." if pretrained else ""
        raise FastudaError(f"Cannot load {name}: {str(error).strip().partition(chr(10))[0]}{advice}") from error
    return module


def _load_weights(module: nn.Module, name: str, file: Path) -> None:
    """Load every backbone tensor, or fail: a half-loaded backbone would train without complaint."""
    from timm.layers import resample_abs_pos_embed

    try:
        state = timm.models.load_state_dict(str(file))
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, KeyError, AttributeError) as error:
        raise FastudaError(f"{file} is not a safetensors file or a plain PyTorch state dict.") from error
    expected = module.state_dict()
    if not expected.keys() & state.keys():  # a fastuda run's model file
        state = {key.removeprefix("backbone."): value for key, value in state.items()}
    vit: Any = module
    if isinstance(module, timm.models.VisionTransformer) and "pos_embed" in state:
        prefix = 0 if vit.no_embed_class else vit.num_prefix_tokens
        state["pos_embed"] = resample_abs_pos_embed(state["pos_embed"], vit.patch_embed.grid_size, None, prefix)

    classifier = getattr(module, "pretrained_cfg", {}).get("classifier") or ()
    layers = {key.partition(".")[0] for key in expected}
    misfits = [
        *(key for key in expected if key not in state and not key.endswith("num_batches_tracked")),
        *(key for key in state if key in expected and state[key].shape != expected[key].shape),
        *(
            key
            for key in state
            if key not in expected and key.split(".")[0] in layers and not key.startswith(classifier)
        ),
    ]
    if misfits:
        raise FastudaError(f"{file} does not fit the backbone {name}: see {some(misfits, len(misfits))}.")
    module.load_state_dict({key: state[key] for key in expected if key in state}, strict=False)


@torch.no_grad()
def feature_width(backbone: nn.Module, image_size: int) -> int:
    try:
        features = backbone.cpu().eval()(torch.zeros(2, 3, image_size, image_size))
    except (RuntimeError, AssertionError) as error:
        raise FastudaError(f"The backbone cannot take {image_size} px images: {error}") from error
    if not isinstance(features, torch.Tensor) or features.ndim != 2:
        raise FastudaError("The backbone must map N x 3 x H x W images to N x D features. Pool and flatten its output.")
    return features.shape[1]
