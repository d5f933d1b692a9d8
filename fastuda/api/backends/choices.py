"""What `auto` may pick, in order of preference, and errors for back ends that are asked for and missing."""

from typing import Any, NamedTuple

import torch

from fastuda.loaders.loader import RESIDENT_SHARE
from fastuda.models.backbone import CUSTOM_BACKBONE
from fastuda.recipes.settings import Config
from fastuda.runtime.devices import is_nvidia, precision_choices, triton_runs_on
from fastuda.runtime.errors import FastudaError
from fastuda.runtime.libraries import installed, require

# The form of each part that the others are tested against.
PLAIN: dict[str, object] = {"device": "cpu", "precision": "fp32", "decoder": "pillow"}
PLAIN |= dict.fromkeys(["compile", "cuda_graphs", "fuse_backbone"], False)
PLAIN |= dict.fromkeys(["loader", "knn", "losses"], "torch")
# With this many images a view, a GPU's own BatchNorm statistics are as good as those of the papers' whole batch.
OWN_STATISTICS_FROM = 32

# Each setting's values, best first.
Choices = dict[str, list[Any]]


class Needs(NamedTuple):
    """What the rules must know about a run beside its settings."""

    processes: int = 1
    capturable: bool = True
    pixel_bytes: int = 0  # of all resized images
    plain_resnet: bool = True


def part_name(setting: str, value: object) -> str:
    """As the user would write it."""
    return f"{setting}={str(value).lower()}"


def _library_choices(setting: str, asked: str, device: str, preferred: list[str]) -> list[Any]:
    if asked == "auto":
        return [*filter(installed, preferred), PLAIN[setting]]
    require(asked)
    if asked == "triton" and not triton_runs_on(device):
        raise FastudaError(
            f"{setting}=triton needs an NVIDIA GPU, or TRITON_INTERPRET=1 to try it on the CPU. Use {setting}=torch."
        )
    return [asked]


def _synchronises(config: Config, processes: int) -> bool:
    if config.sync_batchnorm == "auto":
        return config.batch_size // processes < OWN_STATISTICS_FROM
    return config.sync_batchnorm


def _trains_in_one_piece(config: Config, processes: int) -> bool:
    """Synchronised BatchNorm stops the backbone at every layer."""
    return not config.freeze_backbone and not (processes > 1 and _synchronises(config, processes))


def _fusing_choices(device: str, config: Config, needs: Needs) -> list[bool]:
    # The user's own ResNet may carry changes that the fused pass would skip.
    fits = needs.plain_resnet and config.backbone != CUSTOM_BACKBONE and _trains_in_one_piece(config, needs.processes)
    fits = fits and config.compile is not True and triton_runs_on(device)
    if config.fuse_backbone == "auto":
        return [True, False] if fits and is_nvidia(device) else [False]
    if config.fuse_backbone and not fits:
        raise FastudaError(
            "fuse_backbone=true needs a GPU with Triton, and a plain timm ResNet that is not frozen, compiled or "
            "synchronised between processes."
        )
    return [config.fuse_backbone]


def choices_on(device: str, config: Config, needs: Needs) -> Choices:
    """A setting that the user gave has that one choice. `compile` stays `auto` where the run's length decides."""
    nvidia = is_nvidia(device)
    can_capture = device == "cuda" and needs.processes == 1 and needs.capturable
    if config.cuda_graphs is True and not can_capture:
        raise FastudaError("cuda_graphs=true needs one GPU process and terms that can be captured. Use auto.")
    # The user's own module may branch in Python, which a capture would fix for good.
    capture = can_capture and nvidia and (config.backbone != CUSTOM_BACKBONE or config.freeze_backbone)
    can_compile = nvidia and _trains_in_one_piece(config, needs.processes)
    memory = torch.cuda.get_device_properties().total_memory if nvidia else 0
    resident = config.cache and needs.pixel_bytes <= RESIDENT_SHARE * memory
    preferred = {
        "loader": (["triton", "dali"] if resident else ["dali", "triton"]) if nvidia else [],
        "decoder": ["dali"] if config.loader == "dali" or (nvidia and config.loader != "torch") else [],
        "knn": ["faiss"] if nvidia else [],
        "losses": ["triton"] if nvidia else [],
    }
    return {
        "precision": precision_choices(config.precision, device),
        **{name: _library_choices(name, getattr(config, name), device, each) for name, each in preferred.items()},
        "cuda_graphs": ([True, False] if capture else [False])
        if config.cuda_graphs == "auto"
        else [config.cuda_graphs],
        "fuse_backbone": _fusing_choices(device, config, needs),
        "compile": [False if config.compile == "auto" and not can_compile else config.compile],
        "sync_batchnorm": [_synchronises(config, needs.processes)],
    }
