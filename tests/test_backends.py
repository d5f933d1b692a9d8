"""The rules behind `auto` on a GPU, and what can be fused."""

import pytest

from fastuda import FastudaError
from fastuda.backends import check_fusing, resolve_backends
from fastuda.config import make_config

pytest.importorskip("triton")


@pytest.fixture
def resolved(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    fixed = {"source": ".", "target": ".", "device": "cuda", "knn": "torch", "precision": "bf16"}
    return lambda processes=1, **settings: resolve_backends(make_config(fixed | settings), processes, capturable=True)


@pytest.mark.parametrize(
    ("case", "compiled", "captured"),
    [
        ({}, True, True),
        ({"steps": 100}, False, True),
        ({"fuse_backbone": True}, False, True),
        ({"freeze_backbone": True, "steps": 10_000}, False, True),
        ({"backbone": "custom"}, True, False),
        ({"processes": 2}, False, False),
        ({"processes": 2, "sync_batchnorm": False}, True, False),
        ({"device": "cpu"}, False, False),
    ],
    ids=str,
)
def test_what_is_compiled_and_captured(resolved, case, compiled, captured):
    config = resolved(**case)
    assert (config.compile, config.cuda_graphs) == (compiled, captured)


@pytest.mark.parametrize(
    ("settings", "processes", "plain_resnet"),
    [
        ({}, 1, False),
        ({}, 2, True),
        ({"compile": True}, 1, True),
        ({"freeze_backbone": True}, 1, True),
        ({"backbone": "custom"}, 1, True),
    ],
    ids=str,
)
def test_fusing_that_cannot_be_done_is_refused(resolved, settings, processes, plain_resnet):
    check_fusing(resolved(fuse_backbone=True), 1, plain_resnet=True)
    with pytest.raises(FastudaError, match="fuse_backbone=true needs"):
        check_fusing(resolved(processes, fuse_backbone=True, **settings), processes, plain_resnet)
