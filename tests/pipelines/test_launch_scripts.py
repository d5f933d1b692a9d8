"""The scripts of the root folder pipelines/, run at toy size."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest

from tests.support import ROOT, child_environment

TOY = ["--backbone=small_cnn", "--image-size=14", "--batch-size=8", "--set=device=cpu", "--set=log_every=1"]
SLURM = {
    "srun": 'for node in 0 1; do SLURM_NODEID=$node "${@:2}" & echo $! >> "$JOB/tasks"; done; wait -n && wait -n',
    "scancel": 'kill -TERM $(cat "$JOB/tasks")',
    "scontrol": 'if [ $1 = show ]; then echo 127.0.0.1; echo 127.0.0.1; else touch "$JOB/requeued"; fi',
}


@pytest.fixture
def data(domains, tmp_path):
    """The toy domains in VisDA's layout and in DomainNet's."""
    folder = tmp_path / "my data"
    folder.mkdir()
    for domain, visda, domainnet in zip(domains, ("train", "validation"), ("real", "clipart"), strict=True):
        (folder / visda).symlink_to(domain)
        listed = "".join(
            f"{visda}/{file.parent.name}/{file.name} {len(file.parent.name)}\n" for file in domain.glob("*/*")
        )
        for split in ("train", "test"):
            (folder / f"{domainnet}_{split}.txt").write_text(listed)
    return folder


def start(script, *words, **variables):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    path = os.pathsep.join([variables.get("JOB", "."), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = child_environment(PATH=path, PORT=port, GLOO_SOCKET_IFNAME="lo", **variables)
    return subprocess.Popen([ROOT / "pipelines" / script, *words, *TOY], env=environment)


@pytest.mark.parametrize(
    ("script", "recipe", "processes"), [("one_gpu.sh", "visda", 1), ("eight_gpus.sh", "domainnet", 2)]
)
def test_one_node(script, recipe, processes, data, tmp_path):
    assert start(script, recipe, data, tmp_path / "run", "--steps=6", GPUS="2").wait(200) == 0
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())["backends"]["processes"] == processes
    config = tomllib.loads((tmp_path / "run" / "config.toml").read_text())
    assert config["optimizer"]["lr_scale"] == round(processes**0.5, 2)
    assert ("test" in config) == (recipe == "domainnet")


def test_two_nodes_under_slurm_save_requeue_and_finish(data, tmp_path):
    for name, body in SLURM.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {
        "SUBMIT_DIR": str(ROOT),
        "JOB_NUM_NODES": "2",
        "GPUS_ON_NODE": "1",
        "JOB_ID": "7",
        "JOB_NODELIST": "n[0-1]",
        "CPUS_PER_TASK": "1",
    }
    variables = {f"SLURM_{name}": value for name, value in slurm.items()} | {"JOB": str(tmp_path)}
    words, log = ("slurm.sbatch", "visda", data, tmp_path / "run", "--steps=150"), tmp_path / "run" / "log.jsonl"

    job = start(*words, **variables)
    while not (log.exists() and log.stat().st_size):
        assert job.poll() is None
        time.sleep(0.01)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(100) == 0
    assert (tmp_path / "requeued").exists()
    assert start(*words, **variables).wait(200) == 0
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert (len(metrics["resumed_from"]), metrics["backends"]["processes"]) == (1, 2)
