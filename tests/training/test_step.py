"""The step reads nothing back, survives bad values, and gives the same result compiled or captured."""

import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastuda.kernels.graphs import Recording, _pause
from fastuda.loaders.samplers import shuffled
from fastuda.memory import search
from fastuda.training import replay
from tests.support import needs_faiss
from tests.training.pretend import pretend_cuda_graphs

ALL = "ncl+mcc+leco+cdan+jan+bnm+infomax+afn+mdd+pl+fixmatch+atdoc"
STAGED = ["shot", "mcd", "adda", "can"]
FAST = {"bnm.fast": True}


def finish(rig, steps=6):
    losses = [float(values["loss"]) for values in rig.run(range(steps))]
    return losses, {name: tensor.cpu().clone() for name, tensor in rig.step.state().items()}


class MetaOptimizer(TorchDispatchMode):
    """The fused optimizers' kernels return nothing and have no meta form."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return None if operator.__name__.startswith("_fused_") else operator(*args, **kwargs or {})


@pytest.fixture
def step_on_meta(make_rig, monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "meta")
    monkeypatch.setattr(sys.modules["torch.optim.sgd"], "_device_dtype_check_for_fused", lambda parameter: None)
    monkeypatch.setattr("tests.training.rig.Rig.refresh", lambda self: None)  # refreshes and samplers may read
    monkeypatch.setattr("fastuda.methods.auto.Auto.positions", lambda self: np.arange(9))
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda parameter: None)
    monkeypatch.setattr("fastuda.methods.can.CAN.sampler", lambda self, buffer: shuffled(np.arange(9)))

    def step(method, **settings):
        rig = make_rig(method, **settings)
        with MetaOptimizer():
            return list(rig.run(range(2)))[-1]

    return step


@pytest.mark.parametrize("method", ["source", ALL, "dann+dan+entmin", "auto", *STAGED])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_whole_step_runs_on_the_meta_device(step_on_meta, method, optimizer):
    values = step_on_meta(method, **{"optimizer.name": optimizer}, **FAST)
    assert all(value.is_meta for value in values.values())
    assert {name.partition(".")[0] for name in values} >= set(method.split("+"))


def test_so_does_the_triton_path(step_on_meta, monkeypatch):
    """The launches are stubbed, so this covers the host's side of the loader, the backbone and the losses."""
    augment = pytest.importorskip("fastuda.kernels.augment")
    launches = []
    monkeypatch.setattr(type(augment._crop.fn), "run", lambda kernel, *args, **kwargs: launches.append(kernel))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    resnet = {"backbone": "resnet18", "pretrained": False, "fuse_backbone": True}
    assert step_on_meta("ncl+mcc+leco", loader="triton", losses="triton", **resnet)["loss"].is_meta
    modules = [kernel.fn.__module__.rpartition(".")[2] for kernel in launches]
    assert modules.count("augment") == 2 * 5
    assert set(modules) == {
        *("augment", "batch_norm", "max_pool"),
        *("cross_correlation", "instance_correlation", "mcc", "leco"),
    }


def test_the_meta_device_does_catch_a_host_read(step_on_meta):
    with pytest.raises(RuntimeError, match="meta"):
        step_on_meta("peeks")


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_bad_batch_changes_nothing(make_rig, optimizer):
    rig = make_rig(ALL, **{"optimizer.name": optimizer})
    before = {name: tensor.clone() for name, tensor in rig.step.state().items()}
    gain = rig.engine.loader.gain
    rig.engine.loader.gain = gain * torch.nan
    _, after = finish(rig, 2)
    changed = {name for name in before if not torch.equal(before[name], after[name]) and "num_batches" not in name}
    assert changed == {"guard.streak", "guard.skipped", "step.count"}
    rig.engine.loader.gain = gain
    _, after = finish(rig, 1)
    assert (after["guard.streak"], after["guard.skipped"]) == (0, 2)
    assert not torch.equal(after["model.head.bottleneck.weight"], before["model.head.bottleneck.weight"])


def test_the_schedule(make_rig):
    rig = make_rig("source")
    finish(rig, 7)
    rates = [float(group["lr"]) for group in rig.step.optimizer.param_groups]
    assert rates == pytest.approx([1e-3 * 6**-0.75, 1e-2 * 6**-0.75])


def test_stages_follow_the_terms_starts(make_rig):
    rig = make_rig("mcc+leco", steps=100, warmup=0.1, **{"leco.start": 0.3})
    found = [(stage.steps, [stream.name for stream in stage.streams], stage.adapts) for stage in rig.parts.stages]
    assert found == [
        (range(10), ["source"], False),
        (range(10, 30), ["source", "weak"], True),
        (range(30, 100), ["source", "weak", "strong"], True),
    ]


def test_triton_trains_as_torch_does(make_rig, kernel_device):
    settings = {"device": kernel_device.type, "knn": "torch", "cuda_graphs": False, "augment.cutout": 0}
    results = []
    for form in ("torch", "triton"):
        results.append(finish(make_rig("ncl+mcc+leco", loader=form, losses=form, **settings), 3)[0])
    assert results[1] == pytest.approx(results[0], rel=0.01)


@pytest.mark.parametrize(
    ("method", "knn", "updates"),
    [
        ("ncl+mcc+leco", "torch", 1),
        pytest.param("ncl+mcc+leco", "faiss", 1, marks=needs_faiss),
        ("adda", "torch", 2),
        ("auto", "torch", 1),
    ],
)
def test_compiles_once_a_stage_and_changes_nothing(make_rig, monkeypatch, method, knn, updates):
    expected, _ = finish(make_rig(method, knn=knn))
    graphs, real = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda function, **options: real(function, backend=backend, **options))
    rig = make_rig(method, knn=knn, compile=True)
    first = [float(next(rig.run(range(1)))["loss"])]
    compiled = len(graphs)
    assert first + [float(values["loss"]) for values in rig.run(range(1, 6))] == pytest.approx(expected, rel=1e-4)
    assert len(graphs) == compiled
    assert compiled == 2 * updates  # the backbone, and the head with the terms


@pytest.mark.parametrize(
    ("method", "knn", "pieces"),
    [
        *((method, "torch", 1) for method in ["ncl+mcc+leco+dann", "auto", *STAGED]),
        pytest.param("ncl+mcc+leco+dann", "faiss", 3, marks=needs_faiss),
    ],
)
def test_replay_equals_eager_steps(make_rig, monkeypatch, method, knn, pieces):
    expected_losses, expected = finish(make_rig(method, knn=knn), 8)
    pretend_cuda_graphs(monkeypatch)
    # A real graph never sees the operator, only the kernels that it launches.
    monkeypatch.setattr(search, "_faiss_operator", search._faiss_operator._init_fn)
    recordings = []
    monkeypatch.setattr(replay, "Recording", lambda step: recordings.append(Recording(step)) or recordings[-1])
    rig = make_rig(method, knn=knn)
    rig.engine.speedups.cuda_graphs = True
    losses, state = finish(rig, 8)
    assert rig.engine.speedups.cuda_graphs
    assert losses == pytest.approx(expected_losses)
    torch.testing.assert_close(state, expected)
    assert [len(recording.pieces) for recording in recordings] == [pieces]
    assert _pause.get() is None


@pytest.mark.gpu
@pytest.mark.parametrize("knn", ["torch", pytest.param("faiss", marks=needs_faiss)])
@pytest.mark.parametrize(("precision", "compiled"), [("fp32", False), ("bf16", True), ("fp16", False)])
def test_cuda_graphs_equal_eager_steps(make_rig, knn, precision, compiled):
    torch.compiler.reset()
    settings = {"device": "cuda", "knn": knn, "precision": precision}
    expected, _ = finish(make_rig("ncl+mcc+leco+dann", cuda_graphs=False, compile=False, **settings), 8)
    losses, state = finish(make_rig("ncl+mcc+leco+dann", cuda_graphs=True, compile=compiled, **settings), 8)
    assert losses == pytest.approx(expected, rel=0.1)
    assert state["step.count"] == 8


@pytest.mark.gpu
def test_no_step_makes_the_host_wait(make_rig):
    rig = make_rig(ALL, device="cuda", loader="triton", knn="torch", cuda_graphs=False, **FAST)
    finish(rig, 2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        values = list(rig.run(range(2, 4)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert values[-1]["loss"].isfinite()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_fused_and_captured_resnet_trains_as_the_plain_one_does(make_rig, precision):
    settings = {"device": "cuda", "backbone": "resnet18", "pretrained": False, "image_size": 64, "precision": precision}
    settings |= {"optimizer.lr": 1e-3, "knn": "torch"}
    expected, plain = finish(make_rig("mcc", fuse_backbone=False, cuda_graphs=False, **settings), 8)
    losses, fused = finish(make_rig("mcc", fuse_backbone=True, cuda_graphs=True, **settings), 8)
    assert losses == pytest.approx(expected, rel=0.03)
    for name in (name for name in plain if name.endswith(("running_var", "num_batches_tracked"))):
        torch.testing.assert_close(fused[name], plain[name], rtol=0.05, atol=0)
