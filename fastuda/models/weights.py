"""A backbone's weights from a checkpoint, however its author wrapped them. No pickled code runs."""

import pickle
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from fastuda.runtime.console import say
from fastuda.runtime.errors import FastudaError, some

# Where a file holds several copies, the averaged one is the one that its author evaluated.
PREFERRED = ("state_dict_ema.", "model_ema.", "state_dict.", "model.")
OLD_FORMAT = b"\x80\x02\x8a\x0a"  # a pickle of a ten-byte magic number
MAX_DEPTH = 6


class _Inert:
    """Stands in for each class or function that a pickle names, such as a NumPy scalar or a configuration."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _InertDict:
    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()  # the only kind whose items and attributes the safe reader will set


def _read(file: Path) -> object:
    with file.open("rb") as content:
        start = content.read(9)
    if start.startswith(OLD_FORMAT):
        raise FastudaError(
            f"{file} has the format from before PyTorch 1.6, which cannot be read safely. If you trust it, save it "
            "again: torch.save(torch.load(OLD, 'cpu', weights_only=False), NEW)"
        )
    try:
        if start.endswith(b"{"):
            return load_file(file)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        stand_ins: list[Any] = [(_InertDict if name.lower().endswith("dict") else _Inert, name) for name in names]
        with torch.serialization.safe_globals(stand_ins), file.open("rb") as content:
            return torch.load(content, "cpu", weights_only=True)
    except (
        SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        raise FastudaError(f"{file} is not a safetensors file or a PyTorch checkpoint that is safe to read.") from error


def _tensors(value: object, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, str, Tensor]]:
    """Every tensor with its dict's dotted name and its own, so that a wrapping dict and a prefix are one thing."""
    if isinstance(value, Mapping | list | tuple) and depth < MAX_DEPTH:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if isinstance(item, Tensor):
                yield prefix, f"{prefix}{key}", item
            yield from _tensors(item, f"{prefix}{key}.", depth + 1)


def _misfits(module: nn.Module, expected: Mapping[str, Tensor], state: dict[str, Tensor]) -> list[str]:
    vit: Any = module
    if isinstance(module, timm.models.VisionTransformer) and "pos_embed" in state:
        tokens = 0 if vit.no_embed_class else vit.num_prefix_tokens
        with suppress(RuntimeError):  # then its shape is named below
            state["pos_embed"] = resample_abs_pos_embed(state["pos_embed"], vit.patch_embed.grid_size, None, tokens)
    classifier = getattr(module, "pretrained_cfg", {}).get("classifier") or ()
    layers = {key.partition(".")[0] for key in expected}
    extra = (key for key in state if key not in expected and not key.startswith(classifier))
    return [
        *(key for key in expected if key not in state and not key.endswith("num_batches_tracked")),
        *(key for key in state if key in expected and state[key].shape != expected[key].shape),
        *(key for key in extra if key.partition(".")[0] in layers),
    ]


def load_weights(module: nn.Module, name: str, file: Path) -> None:
    """Load every backbone tensor, or fail: a half-loaded backbone would train without complaint."""
    found, expected = list(_tensors(_read(file))), module.state_dict()
    tensors = {key: tensor for _, key, tensor in found}
    if not tensors:
        raise FastudaError(f"{file} holds no weights by name. If it is a whole model, save its state_dict() instead.")
    anchor = max(expected, key=lambda key: expected[key].numel(), default="")
    prefixes = [key.removesuffix(anchor) for key in tensors if f".{key}".endswith(f".{anchor}")] or [""]
    states = {
        prefix: {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
        for prefix in prefixes
    }
    misfits = {prefix: _misfits(module, expected, state) for prefix, state in states.items()}
    if closest := min(misfits.values(), key=len):
        raise FastudaError(f"{file} does not fit the backbone {name}: see {some(closest, len(closest))}.")
    fitting = {
        prefix: {key: state[key] for key in expected if key in state}
        for prefix, state in states.items()
        if not misfits[prefix]
    }
    prefix = _choose(file, fitting)
    module.load_state_dict(fitting[prefix], strict=False)

    (holder,) = {holder for holder, key, _ in found if key == prefix + anchor} or {""}
    beside = (key for place, key, _ in found if place == holder or re.search("classifier|head|fc", place))
    if unused := [key for key in beside if not any(key.removeprefix(each) in expected for each in fitting)]:
        listed = some(unused, len(unused))
        say(f"The classifier in {file} is dropped, and a new one is trained; --classes keeps it. Not used: {listed}.")


def _choose(file: Path, copies: dict[str, dict[str, Tensor]]) -> str:
    for start in PREFERRED:
        if preferred := [prefix for prefix in copies if prefix.startswith(start)]:
            break
    first, *others = preferred or copies
    for other in others:
        if not all(map(torch.equal, copies[first].values(), copies[other].values())):
            raise FastudaError(
                f"{file} holds two sets of weights, under {first.rstrip('.')!r} and {other.rstrip('.')!r}. "
                "Save the one that you want in a file of its own."
            )
    if len(copies) > 1:
        say(f"{file} holds several sets of weights. Those under {first.rstrip('.')!r} are used.")
    return first
