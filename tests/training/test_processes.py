"""Real processes on the CPU, joined by gloo."""

import json
from pathlib import Path

import pytest
import torch

import fastuda
from tests.support import ROOT, as_options, cli, python, torchrun
from tests.training import two_processes


def test_two_processes_match_one_wait_for_the_slower_and_fail_together(toy, tmp_path):
    done = torchrun(2, Path(two_processes.__file__), json.dumps(toy, default=str), tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    alone = two_processes.one_step_of_each_term(toy)
    assert len(alone) == 22
    torch.testing.assert_close(first, alone, rtol=1e-3, atol=1e-4)

    frozen, tuned = (fastuda.load(tmp_path / name) for name in ("frozen", "tuned"))
    expected = fastuda.train(**two_processes.brought(toy), freeze_backbone=True, out=tmp_path / "alone")
    assert frozen.probabilities(toy["target"]) == pytest.approx(expected.probabilities(toy["target"]), abs=1e-3)
    assert (tuned.metrics["backends"]["processes"], tuned.metrics["labelled_images"]) == (2, 26)
    assert tuned.metrics["accuracy"] > 80

    assert (tmp_path / "slow" / "metrics.json").exists(), done.stderr
    assert done.returncode != 0
    assert "Process 1: Out of memory" in done.stderr
    assert "Connection" not in done.stderr.rpartition("Error: Process 1")[2]
    resumed = fastuda.train(out=tmp_path / "run", resume=True)  # on another number of processes
    assert resumed.metrics["resumed_from"][0] in (4, 6)
    assert resumed.metrics["labelled_images"] == 27


def test_compilation_survives_ddp_and_the_gather(toy, tmp_path):
    script = tmp_path / "compiled.py"
    script.write_text(
        "import functools, torch, fastuda.cli\n"
        "torch.compile = functools.partial(torch.compile, backend='aot_eager')\n"
        "fastuda.cli.main()\n"
    )
    done = torchrun(
        2,
        script,
        "train",
        *as_options(toy | {"compile": True, "steps": 30, "method": "ncl"}),
        "--out",
        tmp_path / "run",
    )
    assert done.returncode == 0, done.stderr
    run = fastuda.load(tmp_path / "run")
    assert (run.metrics["backends"]["processes"], run.metrics["backends"]["compile"]) == (2, True)
    assert run.metrics["accuracy"] == run.evaluate(toy["target"], device="cpu")["accuracy"] > 80
    assert done.stdout.count("Target accuracy") == 1


@pytest.mark.parametrize(("processes", "kills"), [(1, 3), (2, 2)])
def test_killed_runs_end_bit_identical(processes, kills):
    done = python(ROOT / "bench" / "kill_and_resume.py", "--processes", processes, "--kills", kills)
    assert "Bit-identical" in done.stdout, done.stdout + done.stderr


def test_several_rank_zeros_are_refused(toy, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert "each would train alone" in cli("train", *as_options(toy), "--out", tmp_path).err
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert "multiple of 3 processes" in cli("train", *as_options(toy), "--out", tmp_path).err
