"""Checkpoints as people save them."""

import argparse
import os
from collections import OrderedDict, defaultdict
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

from fastuda import FastudaError
from fastuda.models.backbone import make_backbone

MODEL, OTHER = (timm.create_model("test_resnet") for _ in range(2))
STATE = MODEL.state_dict()


class AttributeDict(dict):
    pass


class Opens:
    """Unpickling it would create a file."""

    def __init__(self, path, function=open):
        self.call = function, (str(path), "w") if function is open else (f"touch {path}",)

    def __reduce__(self):
        return self.call


def prefixed(prefix, state=STATE):
    return OrderedDict((prefix + key, value) for key, value in state.items())


SAVED = {
    "the tutorial's": {
        "epoch": 3,
        "model_state_dict": STATE,
        "optimizer_state_dict": {"state": {0: {"m": torch.ones(2)}}},
    },
    "Lightning's": {"state_dict": prefixed("model.net."), "hyper_parameters": AttributeDict(lr=0.1, root=Path("data"))},
    "compiled under DDP": prefixed("module._orig_mod."),
    "NumPy beside it": {"net": STATE, "best": np.float64(0.9), "mean": np.zeros(3), "counts": defaultdict(int, a=1)},
    "with its arguments": {"model": STATE, "args": argparse.Namespace(lr=0.1)},
    "an averaged copy": {"state_dict": OTHER.state_dict(), "state_dict_ema": STATE},
    "two equal copies": {"last": STATE, "best": STATE},
    "in a list": [STATE, 7],
}


def load(tmp_path, saved, **options):
    torch.save(saved, tmp_path / "best.ckpt", **options)
    return make_backbone("test_resnet", 32, weights=tmp_path / "best.ckpt")[0].state_dict()


@pytest.mark.parametrize("form", SAVED)
def test_it_loads_and_says_that_the_classifier_is_dropped(form, tmp_path, capsys):
    assert all(torch.equal(tensor, STATE[name]) for name, tensor in load(tmp_path, SAVED[form]).items())
    (said,) = (line for line in capsys.readouterr().err.splitlines() if "classifier" in line)
    assert said.count("fc.weight") == 1
    assert "optimizer" not in said


def test_a_file_without_a_classifier_loads_quietly(tmp_path, capsys):
    saved = {"state_dict": {key: STATE[key] for key in STATE if not key.startswith("fc")}, "best": np.float32(1)}
    assert load(tmp_path, saved).keys() == saved["state_dict"].keys()
    assert capsys.readouterr().err == ""
    with pytest.raises(FastudaError, match=r"before PyTorch 1\.6.*save it again"):
        load(tmp_path, saved, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize(
    ("saved", "message"),
    [({"student": STATE, "teacher": OTHER.state_dict()}, "under 'student' and 'teacher'"), (MODEL, "state_dict")],
)
def test_what_is_ambiguous_or_needs_code_is_refused(saved, message, tmp_path):
    with pytest.raises(FastudaError, match=message):
        load(tmp_path, saved)


def test_no_pickled_code_runs(tmp_path):
    assert load(tmp_path, {"model": STATE, "extra": Opens(tmp_path / "ran")})
    with pytest.raises(FastudaError, match="safe to read"):
        load(tmp_path, {"model": STATE, "extra": Opens(tmp_path / "ran", os.system)})
    assert not (tmp_path / "ran").exists()
