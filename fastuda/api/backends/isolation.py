"""Runs self-tests in child processes, because a broken GPU library may crash or hang rather than raise."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import torch

from fastuda.runtime.threads import cores

PASSED = "fastuda: passed"
TIMEOUT_SECONDS = 300
MOST_CHILDREN = 4  # each takes memory on the GPU
# A GPU that is full, or serves one process at a time, says nothing about the part.
NO_ROOM = re.compile("busy or unavailable|out of memory")

_passed: set[tuple[str, str]] = set()


def failed_parts(parts: Iterable[str], device: torch.device) -> dict[str, str]:
    """The parts, such as `knn=faiss`, that fail on `device`, each with its cause. A pass holds for this process."""
    waiting = [part for part in parts if (part, str(device)) not in _passed]
    children = max(1, min(len(waiting), cores() // 2, MOST_CHILDREN))
    with ThreadPoolExecutor(children) as pool:
        found = pool.map(lambda first: _test_in_turn(waiting[first::children], device), range(children))
        failures = {part: cause for each in found for part, cause in each.items()}
    _passed.update((part, str(device)) for part in waiting if part not in failures)
    return {part: failures[part] for part in waiting if part in failures}


def _test_in_turn(parts: list[str], device: torch.device) -> dict[str, str]:
    failures = {}
    while parts:
        passed, cause = _run_child(parts, device)
        if passed < len(parts) and not NO_ROOM.search(cause):
            failures[parts[passed]] = cause
        parts = parts[passed + 1 :]
    return failures


def _run_child(parts: list[str], device: torch.device) -> tuple[int, str]:
    """How many parts passed, and why the next one did not."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    if device.type == "cpu":
        environment["TRITON_INTERPRET"] = "1"
    command = [sys.executable, "-P", "-m", "fastuda.api.backends.selftests", str(device), *parts]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired as late:
        return (late.stdout or b"").count(PASSED.encode()), f"no answer in {TIMEOUT_SECONDS} s"
    if done.returncode == -signal.SIGINT:  # Ctrl-C reached the child too
        raise KeyboardInterrupt
    cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    if done.returncode < 0:
        cause = f"it crashed: {signal.strsignal(-done.returncode)}"
    return done.stdout.count(PASSED.encode()), cause or f"exit status {done.returncode}"
