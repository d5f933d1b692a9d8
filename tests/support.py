"""Generated images, and ways to run the command."""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from fastuda.cli import main
from fastuda.runtime.libraries import installed

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
COLORS = {"blue": (40, 60, 170), "green": (50, 160, 60), "red": (170, 50, 40)}

needs_dali = pytest.mark.skipif(not installed("dali"), reason="needs DALI")
needs_faiss = pytest.mark.skipif(not installed("faiss"), reason="needs FAISS")
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the benchmark lists")


def picture(seed, size=(40, 32), color=(120, 110, 130)):
    """Smooth random blobs around a colour."""
    blobs = np.random.default_rng(seed).normal(color, 45, (5, 6, 3)).clip(0, 255).astype(np.uint8)
    return Image.fromarray(blobs).resize(size, Image.Resampling.BICUBIC)


def make_domain(folder, per_class, seed, shift=0, colors=COLORS):
    for label, (name, color) in enumerate(colors.items()):
        (folder / name).mkdir(parents=True)
        for number in range(per_class):
            picture([seed, label, number], color=np.add(color, shift)).save(folder / name / f"{number}.png")
    return folder


def cli(*words):
    """Run the command in this process."""
    out, err = io.StringIO(), io.StringIO()
    argv = mock.patch.object(sys, "argv", ["fastuda", *map(str, words)])
    with argv, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main()
    return SimpleNamespace(code=stop.value.code, out=out.getvalue(), err=err.getvalue())


def as_options(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def child_environment(**extra):
    """For a process that imports this checkout, installed or not, on one thread."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return inherited | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | extra


def python(*words, **variables):
    environment = child_environment(GLOO_SOCKET_IFNAME="lo", **variables)
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=280)


def torchrun(processes, *words, **variables):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return python(*launcher, f"--nproc-per-node={processes}", *words, **variables)
