"""The rules behind `auto` on a GPU, and what can be fused."""

from types import SimpleNamespace

import pytest

from fastuda import FastudaError
from fastuda.api.backends.choices import PLAIN, Needs, choices_on
from fastuda.recipes.settings import make_config
from fastuda.runtime.devices import device_choices

pytest.importorskip("triton")

GB = 10**9


@pytest.fixture
def choices(monkeypatch):
    """On a GPU of 80 GB, with every library installed."""
    monkeypatch.setattr("torch.cuda.is_bf16_supported", lambda including_emulation: True)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda: SimpleNamespace(total_memory=80 * GB))
    monkeypatch.setattr("fastuda.runtime.libraries.find_spec", lambda name: True)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)

    def choose(device="cuda", processes=1, pixel_bytes=GB, plain_resnet=True, **settings):
        config = make_config({"source": ".", "target": "."} | settings)
        return choices_on(device, config, Needs(processes, True, pixel_bytes, plain_resnet))

    return choose


@pytest.mark.parametrize(
    ("case", "compiled", "captured"),
    [
        ({}, "auto", True),
        ({"freeze_backbone": True, "steps": 10_000}, False, True),
        ({"backbone": "custom"}, "auto", False),
        ({"processes": 2}, False, False),
        ({"processes": 2, "batch_size": 64}, "auto", False),
        ({"processes": 2, "sync_batchnorm": False}, "auto", False),
        ({"device": "cpu"}, False, False),
    ],
    ids=str,
)
def test_what_is_compiled_and_captured(choices, case, compiled, captured):
    found = choices(**case)
    assert (found["compile"][0], found["cuda_graphs"][0]) == (compiled, captured)


@pytest.mark.parametrize(
    ("case", "loaders", "decoders"),
    [
        ({}, "triton dali torch", "dali pillow"),
        ({"pixel_bytes": 41 * GB}, "dali triton torch", "dali pillow"),
        ({"cache": False}, "dali triton torch", "dali pillow"),
        ({"loader": "torch"}, "torch", "pillow"),
        ({"device": "cpu", "loader": "dali"}, "dali", "dali pillow"),
    ],
    ids=str,
)
def test_who_decodes_and_who_makes_the_views(choices, case, loaders, decoders):
    found = choices(**case)
    assert (found["loader"], found["decoder"]) == (loaders.split(), decoders.split())


@pytest.mark.parametrize(
    ("processes", "batch", "asked", "expected"),
    [
        (8, 32, "auto", True),
        (8, 248, "auto", True),
        (8, 256, "auto", False),
        (8, 256, True, True),
        (2, 4, False, False),
    ],
)
def test_batchnorm_is_synchronised_only_for_small_shares(choices, processes, batch, asked, expected):
    assert choices(processes=processes, batch_size=batch, sync_batchnorm=asked)["sync_batchnorm"] == [expected]


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_amd_and_apple_take_the_plain_path(choices, monkeypatch, device):
    monkeypatch.setattr("torch.version.hip", "7.2" if device == "cuda" else None)
    found = choices(device)
    assert all(found[name] == [PLAIN[name]] for name in PLAIN.keys() - {"device", "precision"})
    with pytest.raises(FastudaError, match="losses=triton needs an NVIDIA GPU"):
        choices(device, losses="triton")


def test_several_processes_have_one_choice_of_device(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    assert (device_choices("auto"), device_choices("auto", 2)) == (["cuda", "cpu"], ["cuda"])


@pytest.mark.parametrize(
    "obstacle",
    [
        {"plain_resnet": False},
        {"processes": 2},
        {"compile": True},
        {"freeze_backbone": True},
        {"backbone": "custom"},
        {"device": "cpu"},
    ],
    ids=str,
)
def test_a_resnet_is_fused_unless_that_cannot_be_done(choices, obstacle):
    assert (choices()["fuse_backbone"], choices(**obstacle)["fuse_backbone"]) == ([True, False], [False])
    assert choices(fuse_backbone=True)["fuse_backbone"] == [True]
    with pytest.raises(FastudaError, match="fuse_backbone=true needs"):
        choices(fuse_backbone=True, **obstacle)
