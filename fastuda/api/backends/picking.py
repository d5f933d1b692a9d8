"""Turns each `auto` into the best choice that passes its self-test on every process."""

import time
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from fastuda.api.backends.choices import PLAIN, Choices, Needs, choices_on, part_name
from fastuda.api.backends.isolation import failed_parts
from fastuda.api.backends.selftests import SELF_TESTS
from fastuda.models.preprocessing import sides
from fastuda.recipes.settings import BACKEND_SETTINGS, Config
from fastuda.runtime.console import warn
from fastuda.runtime.devices import DTYPES, autocast, device_choices
from fastuda.runtime.errors import FastudaError, one_line
from fastuda.training.team import from_all, own_device

# Compiling is taken to cost two minutes, and to save a quarter of a step.
COMPILE_FROM_SECONDS = 480
TIMED_PASSES = 5


def automatic_settings(config: Config) -> frozenset[str]:
    return frozenset(name for name in BACKEND_SETTINGS if getattr(config, name) == "auto")


def give_way(setting: str, value: Any, cause: str, others: list[Any]) -> None:
    """Say that a part failed. With no `others` to take its place, that is an error."""
    failed = f"{part_name(setting, value)} does not work here ({cause.rstrip('.')})"
    if not others:
        raise FastudaError(f"{failed}. Use --set {part_name(setting, PLAIN[setting])}, or see `fastuda doctor`.")
    warn(f"{failed}, so this run uses {part_name(setting, others[0])}.")


def pick_backends(config: Config, needs: Needs, earlier: Mapping[str, Any]) -> Config:
    """A resumed run keeps its `earlier` picks where it can. `compile` may stay `auto`, until the steps are timed."""
    if earlier.get("sync_batchnorm") is True and config.sync_batchnorm == "auto":
        config = config.model_copy(update={"sync_batchnorm": True})
    devices = _earlier_first(device_choices(config.device, needs.processes), earlier.get("device"))
    while True:
        device, *others = devices
        choices = choices_on(device, config, needs)
        for setting in ("precision", "loader", "decoder", "knn", "losses"):
            choices[setting] = _earlier_first(choices[setting], earlier.get(setting))
        untested = {setting: choices.pop(setting)[0] for setting in ("sync_batchnorm", "compile")}
        if picked := _first_that_work(choices, device, others):
            fused = {"compile": False} if picked["fuse_backbone"] else {}  # which is faster than compiled
            return config.model_copy(update=picked | untested | fused)
        devices = others


def _earlier_first(values: list[Any], earlier: Any) -> list[Any]:
    return sorted(values, key=lambda value: value != earlier)


def _first_that_work(choices: Choices, device: str, other_devices: list[str]) -> dict[str, Any] | None:
    """None if the device itself has to give way."""
    while True:
        picked = {"device": device} | {setting: values[0] for setting, values in choices.items()}
        failures = _failures(picked, device)
        if "device" in failures:
            give_way("device", device, failures["device"], other_devices)
            return None
        if not failures:
            return picked
        for setting, cause in failures.items():
            give_way(setting, picked[setting], cause, choices[setting][1:])
            choices[setting] = choices[setting][1:]


def _failures(picked: Mapping[str, Any], device: str) -> dict[str, str]:
    """The settings whose value fails on any process."""
    parts = {part_name(setting, value): setting for setting, value in picked.items() if value != PLAIN[setting]}
    # This one needs no library that may crash, and a child would add seconds to every run on the CPU.
    here = parts.keys() & {"precision=bf16"} if device == "cpu" else set()
    failed = _failures_here(here) | failed_parts([part for part in parts if part not in here], own_device(device))
    anywhere = {part: cause for each in from_all(failed, device) for part, cause in each.items()}
    return {setting: anywhere[part] for part, setting in parts.items() if part in anywhere}


def _failures_here(parts: Collection[str]) -> dict[str, str]:
    failures = {}
    for part in parts:
        try:
            with torch.random.fork_rng([]):
                SELF_TESTS[part](torch.device("cpu"))
        except (RuntimeError, ArithmeticError) as error:
            failures[part] = one_line(error)
    return failures


def images_that_repay_compiling(backbone: nn.Module, config: Config, batch: int, device: torch.device) -> float:
    """How many images this process must train on in one stage. It times the backbone, and leaves it as it was."""
    dtype, weights = DTYPES[config.precision], [each for each in backbone.parameters() if each.requires_grad]
    if not weights:
        return torch.inf
    images = torch.zeros(batch, *sides(config.image_size), 3, dtype=dtype, device=device).permute(0, 3, 1, 2)
    seconds = []
    for _ in range(TIMED_PASSES):
        started = time.perf_counter()
        with autocast(device, dtype):
            total = backbone.eval()(images).float().sum()
        torch.autograd.grad(total, weights, allow_unused=True)
        total.item()  # waits for the device
        seconds.append(time.perf_counter() - started)
    return COMPILE_FROM_SECONDS * batch / max(from_all(min(seconds), config.device))


def compiling_works(device: str) -> bool:
    picked = _first_that_work({"compile": [True, False]}, device, [])
    return bool(picked and picked["compile"])
