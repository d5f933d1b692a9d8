"""Resuming, and each fault injected."""

import errno
import json
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import fastuda
from fastuda import FastudaError
from fastuda.loaders.loader import Loader
from fastuda.methods import Term
from fastuda.runtime.errors import Interrupted
from fastuda.runtime.storage import read_tensors
from fastuda.training.engine import Engine
from tests.support import picture

METHOD = "ncl+cdan+atdoc"


@pytest.fixture
def settings(toy, tmp_path):
    return toy | {"method": METHOD, "checkpoint_every": 2, "out": tmp_path / "run", "resume": True}


@pytest.fixture(scope="module")
def undisturbed(toy, tmp_path_factory):
    return stored(fastuda.train(**toy, method=METHOD, out=tmp_path_factory.mktemp("undisturbed")).folder)


def stored(folder):
    before = read_tensors(folder / "before.safetensors", 2)[0]["target_z"].tolist()
    return [before, *((folder / name).read_bytes() for name in ("model.safetensors", "log.jsonl"))]


def fail_at(step, action, settings, error=FastudaError, match=None):
    """Train with `action` injected where the batch of `step`, counted from 0, is loaded."""
    load = Engine.load

    def faulty(self, stage, draw, number):
        if number == step:
            action()
        return load(self, stage, draw, number)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(error, match=match):
        patch.setattr(Engine, "load", faulty)
        fastuda.train(**settings)


def interrupt(step, settings, number=signal.SIGTERM):
    error = KeyboardInterrupt if number == signal.SIGINT else Interrupted
    fail_at(step, lambda: os.kill(os.getpid(), number), settings, error, f"after step {step + 1}")


def raises(error):
    def action(*args):
        raise error

    return action


def test_signals_save_and_resuming_is_exact(settings, undisturbed):
    for step, number in ((0, signal.SIGINT), (3, signal.SIGUSR1), (6, signal.SIGTERM), (11, signal.SIGTERM)):
        interrupt(step, settings, number)
    run = fastuda.train(out=settings["out"], resume=True)
    assert run.metrics["resumed_from"] == [1, 4, 7, 12]
    assert stored(run.folder) == undisturbed


@pytest.mark.parametrize("change", [{"optimizer.name": "adamw"}, {"freeze_backbone": True}])
def test_resuming_is_exact_with_dropout(settings, tmp_path, change):
    def fresh():
        torch.manual_seed(0)
        return (
            settings
            | change
            | {"backbone": torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(588, 8), torch.nn.Dropout())}
        )

    interrupt(6, fresh())
    assert stored(fastuda.train(**fresh()).folder) == stored(fastuda.train(**fresh() | {"out": tmp_path / "b"}).folder)


def test_a_finished_run_is_never_touched(settings):
    folder = fastuda.train(**settings).folder
    before = {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in folder.iterdir()}
    assert fastuda.train(**settings).metrics["resumed_from"] == []
    with pytest.raises(FastudaError, match="already holds a run"):
        fastuda.train(**settings | {"resume": False})
    with pytest.raises(FastudaError, match="seed was 0 and is now 1"):
        fastuda.train(**settings, seed=1)
    assert {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in folder.iterdir()} == before


def test_another_folder_and_a_busy_one_are_refused(settings):
    settings["out"].mkdir()
    with FileLock(settings["out"] / ".lock"), pytest.raises(FastudaError, match="Another job"):
        fastuda.train(**settings)
    (settings["out"] / "thesis.tex").touch()
    with pytest.raises(FastudaError, match="not empty"):
        fastuda.train(**settings)


def test_changed_settings_and_data_are_named(settings, tmp_path, undisturbed):
    interrupt(6, settings)
    with pytest.raises(FastudaError, match=r"ncl\.k was 5 and is now 3"):
        fastuda.train(**settings, ncl={"k": 3})
    source = Path(shutil.copytree(settings["source"], tmp_path / "moved"))
    (source / "red" / "0.png").rename(source / "blue" / "x.png")
    with pytest.raises(FastudaError, match="source labels have changed"):
        fastuda.train(**settings | {"source": source})
    (source / "blue" / "x.png").rename(source / "red" / "0.png")
    picture(0).save(source / "red" / "new.png")
    with pytest.raises(FastudaError, match=r"source images have changed, from 48 files .* to 49 files"):
        fastuda.train(**settings | {"source": source})
    (source / "red" / "new.png").unlink()
    assert stored(fastuda.train(**settings | {"source": source}).folder) == undisturbed


@pytest.mark.parametrize("damage", ["cut short", "one bit"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(settings, undisturbed, damage, capsys):
    interrupt(7, settings)
    newest = max((settings["out"] / "checkpoints").iterdir())
    content = bytearray(newest.read_bytes())
    content[-500] ^= 1
    newest.write_bytes(content[:-9] if damage == "cut short" else content)
    run = fastuda.train(**settings)
    assert "damaged" in capsys.readouterr().err
    assert run.metrics["resumed_from"] == [6]
    assert stored(run.folder) == undisturbed


def test_a_full_disk(settings, undisturbed):
    def half_written(path, content):
        with path.open("wb") as file:
            file.write(content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    interrupt(5, settings)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(FastudaError, match=r"No space.*step-0+8.*--resume"):
        patch.setattr(Path, "write_bytes", half_written)
        fastuda.train(**settings)
    assert len(list((settings["out"] / "checkpoints").iterdir())) == 2
    assert stored(fastuda.train(**settings).folder) == undisturbed


@pytest.mark.parametrize(
    "action", [raises(torch.OutOfMemoryError("CUDA out of memory")), raises(MemoryError()), lambda: torch.empty(2**60)]
)
def test_running_out_of_memory(settings, undisturbed, action):
    fail_at(7, action, settings, match="Out of memory.*--batch-size")
    run = fastuda.train(**settings)
    assert run.metrics["resumed_from"] == [6]
    assert stored(run.folder) == undisturbed


@pytest.mark.parametrize("fault", ["died", "gave nothing"])
def test_a_loader_worker_that_dies_or_hangs(settings, undisturbed, monkeypatch, fault):
    from fastuda.runtime import threads

    monkeypatch.setattr(Loader, "ahead", lambda self, work, items: threads.prefetch(work, items, 2))
    release = threading.Event()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threads, "STALL_SECONDS", 2)
        fail_at(
            7, raises(SystemExit()) if fault == "died" else release.wait, settings, match=f"worker {fault}.*--resume"
        )
    release.set()
    assert stored(fastuda.train(**settings).folder) == undisturbed


def test_an_image_that_vanishes(settings, tmp_path, undisturbed):
    target = Path(shutil.copytree(settings["target"], tmp_path / "target"))
    settings |= {"target": target, "cache": False}
    file = target / "red" / "3.png"
    fail_at(6, lambda: file.rename(tmp_path / "away"), settings, match=r"red/3\.png \(No such file.*Restore")
    (tmp_path / "away").rename(file)
    assert stored(fastuda.train(**settings).folder) == undisturbed


class Sours(Term, name="sours"):
    """Not finite from `start` on, yet with a finite gradient."""

    def forward(self, outputs):
        return {"value": outputs.weak.logits.mean() + torch.inf}


class Hiccups(Term, name="hiccups"):
    def forward(self, outputs):
        return {"value": outputs.weak.logits.mean() / ((outputs.progress - 0.5).abs() > 0.01)}


def test_a_loss_that_stays_non_finite_stops_the_run_and_is_named(settings):
    with pytest.raises(FastudaError, match=r"The loss of sours\.value was not finite"):
        fastuda.train(**settings | {"method": "ncl+sours"})
    tensors, header = read_tensors(max((settings["out"] / "checkpoints").iterdir()), 2)
    assert header["step"] == 8
    assert all(tensor.isfinite().all() for tensor in tensors.values())
    assert not (settings["out"] / "model.safetensors").exists()


def test_one_bad_step_is_skipped(settings):
    run = fastuda.train(**settings | {"method": "hiccups", "log_every": 1})
    assert run.metrics["skipped_steps"] == 1
    log = map(json.loads, (run.folder / "log.jsonl").read_text().splitlines())
    assert [row["step"] for row in log if row["loss"] is None] == [7]


def test_resuming_keeps_a_rebalanced_plan(settings, tmp_path, capsys):
    settings |= {"target": settings["target"] / "red", "rebalance": True, "steps": 30}
    interrupt(20, settings)
    assert "drawn evenly" in capsys.readouterr().err
    resumed = fastuda.train(**settings)
    assert stored(resumed.folder) == stored(fastuda.train(**settings | {"out": tmp_path / "b"}).folder)
    assert stored(resumed.folder) != stored(
        fastuda.train(**settings | {"out": tmp_path / "c", "rebalance": False}).folder
    )


@pytest.mark.gpu
def test_resuming_is_exact_on_a_gpu(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    settings |= {"device": "cuda", "precision": "auto", "backbone": "resnet18", "pretrained": False, "image_size": 64}
    settings |= {"method": "ncl+mcc+leco", "steps": 30, "loader": "triton", "knn": "torch"}
    fail_at(20, lambda: os.kill(os.getpid(), signal.SIGTERM), settings, Interrupted)
    assert stored(fastuda.train(**settings).folder) == stored(
        fastuda.train(**settings | {"out": tmp_path / "b"}).folder
    )
