"""Verify fastuda on this machine's GPU in under 8 minutes, with no network. Without a GPU it rehearses at toy size."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from itertools import starmap
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, NamedTuple

import checkout
import prerequisites  # noqa: F401
import torch
import typer
from generated import write_data_set

from fastuda.api.backends.choices import part_name
from fastuda.api.doctor import describe_machine
from fastuda.runtime.libraries import installed
from fastuda.runtime.storage import write_json

DEADLINE_SECONDS = 460


class Stage(NamedTuple):
    words: list[object]  # Python's arguments
    seconds: float
    result: Path | None = None


def stages(scratch: Path, gpu: bool, real_race: list[str]) -> dict[str, Stage]:
    """The most valuable first. The GPU's training runs have the shape of the speed targets: ResNet-50 at 224 px."""
    source, target = write_data_set("toy", scratch)
    toy = ["--set=backbone=small_cnn", "--set=image_size=14", "--set=batch_size=8"]
    model = ["--set=pretrained=false", "--steps=300"] if gpu else [*toy, "--steps=30"]
    train = [
        "-m",
        "fastuda",
        "train",
        "--source",
        source,
        "--target",
        target,
        "--method=ncl+mcc+leco",
        "--set=warmup=0",
    ]

    def training(name: str, seconds: float, *words: str) -> Stage:
        return Stage([*train, *model, *words, "--out", scratch / name], seconds, scratch / name / "metrics.json")

    tests = ["-m", "gpu", *(["-n", "6"] if find_spec("xdist") else [])] if gpu else ["tests/memory"]
    race = ["bench/throughput.py", "--methods=ncl", *(["--rounds=3"] if gpu else ["--rounds=1", "--data=toy", *toy])]
    kernels, rates, curves = (scratch / f"{name}.json" for name in ("kernels", "rates", "curves"))
    short = [model[-1], model[-1].replace("--", "--set=")]  # the loops' steps, and the default's
    wait = ["bench/time_to_accuracy.py", "--contenders=default,tuned", "--json", curves]
    wait += real_race or [scratch, "source:target", *model[:-1], *short]
    found = {
        "training": training("training", 110),
        "unfused": training("unfused", 70, "--set=fuse_backbone=false"),
        "tests": Stage(["-m", "pytest", "-q", "-p", "no:cacheprovider", *tests], 100),
        "throughput": Stage([*race, "--json", rates], 240, rates),
        "kernels": Stage(["kernels/run.py", "--brief", "--no-plot", "--json", kernels], 80, kernels),
        "accuracy": Stage(wait, 120, curves),
        "compiled": training("compiled", 240, "--set=compile=true"),
    }
    return {name: stage for name, stage in found.items() if gpu or name not in ("unfused", "compiled")}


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


def summary(done: dict[str, Any]) -> str:
    lines = [f"{done['state']} in {done['seconds']:.0f} s"]
    if "images_per_second" in (metrics := done["result"] or {}):
        lines[0] += (
            f", {metrics['images_per_second']:,.0f} images/s after {metrics['seconds']['setup']:.1f} s of set-up"
        )
        lines.append(", ".join(starmap(part_name, metrics["backends"].items())))
    output = done["output"].strip().splitlines()
    lines += [line for line in output if line.startswith("Warning:")] if done["state"] == "ok" else output[-3:]
    return "\n  ".join(lines)


def main(
    out: Annotated[Path, typer.Option("--out", "--json")] = Path("gpu_check.json"),
    only: Annotated[list[str] | None, typer.Option(help="Run just this stage, with all the time there is.")] = None,
    race: Annotated[str, typer.Option(help="Arguments of time_to_accuracy.py, to race on real images.")] = "",
) -> None:
    started, gpu = time.monotonic(), torch.cuda.is_available()
    report: dict[str, Any] = {"format_version": 1, "rehearsal": not gpu, "hardware": describe_machine(), "stages": {}}
    report["installed"] = {name: installed(name) for name in ("triton", "dali", "faiss")}
    write_json(out, report)
    with TemporaryDirectory() as folder:
        os.environ |= {"HF_HUB_OFFLINE": "1", "FASTUDA_CACHE": f"{folder}/cache"}
        known = stages(Path(folder), gpu, shlex.split(race))
        for name in set(only or ()) - known.keys():
            raise typer.BadParameter(f"{name} is none of {', '.join(known)}.")
        for name in only or known:
            left = DEADLINE_SECONDS - (time.monotonic() - started)
            seconds = left if only else min(known[name].seconds, left)
            done = report["stages"][name] = run_stage(known[name], seconds, Path(folder, "log"))
            write_json(out, report)
            print(f"{name}: {summary(done)}", flush=True)
    print(f"Wrote {out}")
    sys.exit(any(stage["state"] != "ok" for stage in report["stages"].values()))


if __name__ == "__main__":
    typer.run(main)
