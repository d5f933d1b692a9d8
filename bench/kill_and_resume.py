"""SIGKILL a run at seeded moments, resume it each time, and compare it bit for bit with an undisturbed one."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import checkout  # noqa: F401
import psutil
import typer
from generated import write_data_set

STEPS_A_KILL = 12
PATIENCE_SECONDS = 200


def wait_for(condition: Callable[[], object], process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            sys.exit("The run ended or stalled before it could be killed.")
        time.sleep(0.0002)


def kill(process: subprocess.Popen[bytes], family: list[psutil.Process]) -> None:
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.send_signal(signal.SIGKILL)
    process.wait()


def main(kills: int = 20, processes: int = 1, seed: int = 0) -> None:
    moments = random.Random(seed)
    with TemporaryDirectory() as folder:
        scratch, steps = Path(folder), STEPS_A_KILL * (kills + 2)
        os.environ |= {"FASTUDA_CACHE": f"{folder}/cache", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        source, target = write_data_set("toy", scratch)
        launcher = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={processes}",
        ]
        command = [sys.executable, *(launcher if processes > 1 else []), "-m", "fastuda", "train", "--resume"]
        command += [f"--source={source}", f"--target={target}", "--method=ncl+mcc+leco+dann", "--backbone=small_cnn"]
        command += ["--image-size=14", "--batch-size=8", f"--steps={steps}", "--checkpoint-every=3"]
        command += ["--set=log_every=1", "--set=device=cpu", "--out"]
        whole, killed = scratch / "whole", scratch / "killed"
        subprocess.run([*command, whole], check=True, capture_output=True)

        def text(name: str) -> str:
            return (killed / name).read_text() if (killed / name).exists() else ""

        def writing() -> set[tuple[Path, int]]:
            with suppress(FileNotFoundError):
                return {(file, file.stat().st_mtime_ns) for file in killed.glob("checkpoints/.*.partial")}
            return set()

        during_writes = 0
        for number in range(kills):
            left_over, step = writing(), number * STEPS_A_KILL + moments.randint(4, STEPS_A_KILL)
            process = subprocess.Popen([*command, killed], stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
            wait_for(lambda step=step: text("log.jsonl").count("\n") >= step, process)
            family = [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]
            if number % 2:
                time.sleep(moments.uniform(0, 0.03))
            else:
                wait_for(lambda left_over=left_over: writing() - left_over, process)
            kill(process, family)
            during_writes += bool(writing() - left_over)
        subprocess.run([*command, killed], check=True, capture_output=True)

        compared = ("model.safetensors", "log.jsonl", "before.safetensors", "after.safetensors")
        different = [name for name in compared if (whole / name).read_bytes() != (killed / name).read_bytes()]
        print(f"{kills} kills of {processes} process(es), {during_writes} during a checkpoint write")
        print("Resumed from", json.loads(text("metrics.json"))["resumed_from"])
        print(f"Different: {different}" if different else "Bit-identical")
        sys.exit(bool(different))


if __name__ == "__main__":
    typer.run(main)
