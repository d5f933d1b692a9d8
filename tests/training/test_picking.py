"""A part that `auto` picked and that is broken gives way to the next best. One that was asked for is an error."""

import os
import sys
import tomllib
from unittest import mock

import pytest
import torch

import fastuda
from fastuda import FastudaError
from fastuda.api.backends import isolation, picking
from fastuda.api.backends.choices import PLAIN
from fastuda.methods import Term
from fastuda.runtime.libraries import installed
from fastuda.training.step import objective
from tests.support import needs_dali, needs_faiss
from tests.training.pretend import pretend_cuda_graphs
from tests.training.test_faults import interrupt

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")

METHOD = "ncl+mcc+leco"
# A part, the function to break, its replacement, and the cause that the user must be told.
BREAKS = [
    ("losses=triton", "triton.runtime.interpreter.InterpretedFunction.run", "fail('no C compiler')", "no C compiler"),
    ("loader=triton", "fastuda.loaders.triton_loader.render_views", "wrap(lambda views: views.flip(3))", "differ"),
    ("fuse_backbone=true", "fastuda.kernels.max_pool.max_pool", "wrap(lambda pooled: pooled.flip(3))", "differ"),
    ("loader=dali", "fastuda.loaders.dali_loader.argument_tables", "wrap(lambda tables: tables * 0)", "differ"),
    ("decoder=dali", "fastuda.loaders.dali_decoder.decode_graph", "fail('no nvJPEG')", "no nvJPEG"),
    ("knn=faiss", "faiss.knn", "lambda *_, **__: os.abort()", "crashed: Aborted"),
    ("precision=bf16", "fastuda.api.backends.selftests.autocast", "fail('no bf16')", "no bf16"),
    ("compile=true", "torch.compile", "fail('no C++ compiler')", "no C++ compiler"),
    ("cuda_graphs=true", "torch.cuda.Stream", "fail('no streams')", "no streams"),
]
BREAKER = """
import os, pkgutil
from unittest import mock

def fail(message):
    return mock.Mock(side_effect=RuntimeError(message))

def wrap(change, real=pkgutil.resolve_name({target!r})):
    return lambda *arguments: change(real(*arguments))

patch = mock.patch({target!r}, {replacement})
"""


def weights(run):
    return (run.folder / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def plain(toy, tmp_path_factory):
    return weights(fastuda.train(**toy | PLAIN, method=METHOD, out=tmp_path_factory.mktemp("plain")))


@pytest.fixture
def offer(monkeypatch):
    """Have `auto` prefer on the CPU what it would on a GPU."""
    real, offered = picking.choices_on, {}
    monkeypatch.setattr(picking, "choices_on", lambda *facts: real(*facts) | offered)
    monkeypatch.setattr(picking, "COMPILE_FROM_SECONDS", 0)
    return offered.update


@pytest.fixture
def break_everywhere(tmp_path, monkeypatch):
    """In this process, and in the children that run the self-tests."""
    monkeypatch.setattr(isolation, "_passed", set())

    def start(target, replacement):
        code, names = BREAKER.format(target=target, replacement=replacement), {}
        (tmp_path / "site").mkdir()
        (tmp_path / "site" / "sitecustomize.py").write_text(f"{code}patch.start()\n")
        monkeypatch.syspath_prepend(tmp_path / "site")
        exec(code, names)
        names["patch"].start()

    yield start
    mock.patch.stopall()


@pytest.mark.parametrize(("part", "target", "replacement", "cause"), BREAKS, ids=[each[0] for each in BREAKS])
def test_a_broken_part_gives_way(
    part, target, replacement, cause, toy, plain, offer, break_everywhere, tmp_path, capsys
):
    setting, value = part.split("=")
    if value in ("dali", "faiss") and not installed(value):
        pytest.skip(f"needs {value}")
    offer({setting: ["auto"] if setting == "compile" else [value == "true" or value, PLAIN[setting]]})
    break_everywhere(target, replacement)
    run = fastuda.train(**toy | {setting: "auto"}, method=METHOD, out=tmp_path / "run")
    assert weights(run) == plain
    assert run.metrics["backends"][setting] == getattr(run.config, setting) == PLAIN[setting]
    (warning,) = (line for line in capsys.readouterr().err.splitlines() if "Warning" in line)
    assert part in warning
    assert cause in warning


def test_so_does_a_device(toy, plain, tmp_path, monkeypatch, capsys):
    if torch.mps.is_available():
        pytest.skip("this device works")
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert weights(fastuda.train(**toy | {"device": "auto"}, method=METHOD, out=tmp_path)) == plain
    assert "device=mps does not work here" in capsys.readouterr().err


@needs_dali
def test_the_next_best_is_tested_and_used_and_a_resume_keeps_it(toy, offer, tmp_path, monkeypatch):
    broken, tested = {"loader=triton"}, []

    def failed_parts(parts, device):
        tested.extend(parts)
        return dict.fromkeys(broken.intersection(parts), "broken")

    monkeypatch.setattr(picking, "failed_parts", failed_parts)
    offer({"loader": ["triton", "dali", "torch"]})
    interrupt(2, toy | {"out": tmp_path})
    assert tested == ["loader=triton", "loader=dali"]

    broken.clear()
    interrupt(5, {"out": tmp_path, "resume": True})
    assert tomllib.loads((tmp_path / "config.toml").read_text())["loader"] == "dali"
    broken.update(["loader=dali", "loader=triton"])  # as on another node
    assert fastuda.train(out=tmp_path, resume=True).metrics["backends"]["loader"] == "torch"


@needs_faiss
def test_a_part_that_was_asked_for_stays_an_error(toy, break_everywhere, tmp_path):
    break_everywhere("faiss.knn", "lambda queries, bank, k, metric: (0, (queries @ bank.T).argsort()[:, :k])")
    with pytest.raises(FastudaError, match=r"knn=faiss does not work here \(its neighbours differ.*--set knn=torch"):
        fastuda.train(**toy, knn="faiss", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_hang_fails_and_a_busy_gpu_does_not(monkeypatch, tmp_path):
    (tmp_path / "python").write_text(
        "#!/bin/sh\nshift 4\nfor part; do case $part in\n"
        "hangs) exec sleep 99;; busy) echo 'device is busy or unavailable' >&2; exit 1;;\n"
        f"stopped) exec {sys.executable} -c 'raise KeyboardInterrupt';; *) echo '{isolation.PASSED}';; esac; done\n"
    )
    os.chmod(tmp_path / "python", 0o755)
    monkeypatch.setattr("sys.executable", tmp_path / "python")
    monkeypatch.setattr(isolation, "TIMEOUT_SECONDS", 1)
    cpu = torch.device("cpu")
    assert isolation.failed_parts(["fine", "hangs", "busy", "good"], cpu) == {"hangs": "no answer in 1 s"}
    with pytest.raises(KeyboardInterrupt):
        isolation.failed_parts(["stopped"], cpu)


@pytest.fixture
def passes_self_tests(monkeypatch):
    monkeypatch.setattr(picking, "failed_parts", lambda parts, device: {})


@pytest.mark.parametrize("fault", ["raises", "is wrong"])
def test_compiling_that_fails_on_the_real_step(fault, toy, plain, offer, passes_self_tests, tmp_path, monkeypatch):
    def compile_badly(function, dynamic):
        def compiled(*arguments):
            result = function(*arguments)  # so that the running statistics and the banks have moved
            if function is not objective:
                return result
            if fault == "raises":
                raise RuntimeError("no lowering")
            return 2 * result[0], *result[1:]

        return compiled

    monkeypatch.setattr(torch, "compile", compile_badly)
    with pytest.raises(FastudaError, match="compile=true does not work here"):
        fastuda.train(**toy, method=METHOD, compile=True, out=tmp_path / "asked")
    offer({"compile": ["auto"]})
    run = fastuda.train(**toy, method=METHOD, out=tmp_path / "run")
    assert weights(run) == plain
    assert run.metrics["backends"]["compile"] is run.config.compile is False


class Hooks(Term, name="hooks"):
    def __init__(self, options, context):
        super().__init__(options, context)
        self.seen = []
        context.network.backbone.layer1.register_forward_hook(lambda module, inputs, output: self.seen.append(output))

    def forward(self, outputs):
        return {"value": self.seen.pop().square().mean()}


def test_a_backbone_that_a_term_hooks_into_is_not_fused(toy, offer, passes_self_tests, tmp_path, capsys):
    offer({"fuse_backbone": [True, False]})
    resnet = {"backbone": "resnet18", "pretrained": False, "steps": 2, "warmup": 0}
    assert fastuda.train(**toy | resnet, method="hooks", out=tmp_path).config.fuse_backbone is False
    assert "fuse_backbone=true does not work here (the method has" in capsys.readouterr().err


def test_a_term_that_cannot_be_captured(toy, offer, passes_self_tests, tmp_path, monkeypatch, capsys):
    settings = toy | {"method": "ncl+peeks", "steps": 20, "peeks.weight": 1e-6}
    expected = weights(fastuda.train(**settings, out=tmp_path / "plain"))
    pretend_cuda_graphs(monkeypatch)
    offer({"cuda_graphs": [True, False]})
    assert weights(fastuda.train(**settings, out=tmp_path / "run")) == expected
    assert "cuda_graphs=true does not work here (a host read" in capsys.readouterr().err


@pytest.mark.parametrize(("images", "compiled_steps"), [(1000, 0), (100, 8), (32, 12)])
def test_only_stages_that_repay_it_are_compiled(images, compiled_steps, toy, offer, passes_self_tests, tmp_path):
    """The warm-up has 32 images, and the rest 192."""
    offer({"compile": ["auto"]})
    spies = []
    with (
        mock.patch("fastuda.api.assembly.images_that_repay_compiling", return_value=images),
        mock.patch("torch.compile", lambda function, dynamic: spies.append(mock.Mock(wraps=function)) or spies[-1]),
    ):
        run = fastuda.train(**toy, out=tmp_path)
    assert sum(spy.call_count for spy in spies) == 2 * compiled_steps
    assert run.config.compile == (compiled_steps > 0)
