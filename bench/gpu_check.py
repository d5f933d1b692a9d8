"""Verify fastuda on this machine's GPU in under 8 minutes, with no network. Without a GPU it rehearses at toy size."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, NamedTuple

import checkout
import torch
import typer
from generated import write_data_set

from fastuda.backends import installed
from fastuda.diagnosis import describe_machine
from fastuda.storage import write_json

DEADLINE_SECONDS = 460


class Stage(NamedTuple):
    words: list[object]  # Python's arguments
    seconds: float
    result: Path | None = None


def stages(scratch: Path, gpu: bool) -> dict[str, Stage]:
    source, target = write_data_set("toy", scratch)
    toy = ["--set=backbone=small_cnn", "--set=image_size=14", "--set=batch_size=8"]
    model = (
        ["--backbone=resnet18", "--set=pretrained=false", "--image-size=64", "--steps=300"]
        if gpu
        else [*toy, "--steps=30"]
    )
    train = ["-m", "fastuda", "train", "--source", source, "--target", target, "--method=ncl+mcc+leco", *model]
    tests = ["-m", "gpu"] if gpu else ["tests/memory"]
    race = ["bench/throughput.py", *(["--rounds=3"] if gpu else ["--rounds=1", "--data=toy", "--methods=ncl", *toy])]
    kernels, rates = scratch / "kernels.json", scratch / "rates.json"
    return {
        "tests": Stage(
            [
                "-m",
                "pytest",
                "-q",
                "-p",
                "no:cacheprovider",
                *(["-n", "6"] if gpu and find_spec("xdist") else []),
                *tests,
            ],
            100,
        ),
        "training": Stage([*train, "--out", scratch / "run"], 50, scratch / "run" / "metrics.json"),
        "kernels": Stage(["kernels/run.py", "--brief", "--no-plot", "--json", kernels], 80, kernels),
        "throughput": Stage([*race, "--json", rates], DEADLINE_SECONDS, rates),
    }


def run_stage(stage: Stage, seconds: float, log: Path) -> dict[str, Any]:
    """Never raises. A stage that runs out of time keeps the results that it had written."""
    started = time.monotonic()
    with log.open("w") as output:
        command = [sys.executable, "-u", *map(str, stage.words)]
        process = subprocess.Popen(command, cwd=checkout.ROOT, stdout=output, stderr=output, start_new_session=True)
        try:
            state = "failed" if process.wait(max(seconds, 0)) else "ok"
        except subprocess.TimeoutExpired:
            state = "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    result = json.loads(stage.result.read_text()) if stage.result and stage.result.exists() else None
    return {"state": state, "seconds": time.monotonic() - started, "result": result, "output": log.read_text()[-6000:]}


def main(out: Annotated[Path, typer.Option("--out", "--json")] = Path("gpu_check.json")) -> None:
    started, gpu = time.monotonic(), torch.cuda.is_available()
    report: dict[str, Any] = {"format_version": 1, "rehearsal": not gpu, "hardware": describe_machine(), "stages": {}}
    report["installed"] = {name: installed(name) for name in ("triton", "dali", "faiss")}
    with TemporaryDirectory() as folder:
        os.environ |= {"HF_HUB_OFFLINE": "1", "FASTUDA_CACHE": f"{folder}/cache"}
        for name, stage in stages(Path(folder), gpu).items():
            left = DEADLINE_SECONDS - (time.monotonic() - started)
            done = report["stages"][name] = run_stage(stage, min(stage.seconds, left), Path(folder, "log"))
            print(f"{name}: {done['state']} in {done['seconds']:.0f} s", flush=True)
            write_json(out, report)
    print(f"Wrote {out}")
    sys.exit(any(stage["state"] != "ok" for stage in report["stages"].values()))


if __name__ == "__main__":
    typer.run(main)
