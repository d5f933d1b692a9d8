"""Times the forms of an operation, and draws the result. Interpreted kernels are checked but not timed."""

import os
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

runpy.run_path(str(Path(__file__).resolve().parents[1] / "bench" / "checkout.py"))
GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"

Shape = tuple[int, ...]
Forms = dict[str, Callable[[], Tensor]]
Row = dict[str, Any]

# Batch and classes. The first is the headline shape; the last three were not used to choose the tiles.
CLASS_SHAPES = [(batch, classes) for batch in (32, 128, 1024) for classes in (31, 12, 65, 345)]
CLASS_SHAPES += [(36, 2), (200, 1000), (777, 129)]


class Benchmark(NamedTuple):
    """`forms` gives calls that return the same tensor. The first is the one that fastuda uses."""

    axes: str
    shapes: list[Shape]
    smoke: Shape
    forms: Callable[..., Forms]
    tolerance: float = 0.02  # relative, between the forms' results


def activations(batch: int, channels: int, side: int) -> Tensor:
    return torch.randn(batch, side, side, channels, device=DEVICE, dtype=torch.bfloat16).permute(0, 3, 1, 2)


def gradient_forms(
    fused: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    first: Tensor,
    *rest: Any,
    upstream: Tensor | None = None,
) -> Forms:
    """A forward and a backward pass, as in training: the gradient goes to one input."""

    def with_gradient(operation: Callable[..., Tensor]) -> Callable[[], Tensor]:
        def call() -> Tensor:
            leaf = first.detach().requires_grad_()
            return torch.autograd.grad(operation(leaf, *rest), leaf, upstream)[0]

        return call

    torch.compiler.reset()
    forms = {"triton": fused, "eager": plain} | ({"compiled": torch.compile(plain, dynamic=False)} if GPU else {})
    return {form: with_gradient(operation) for form, operation in forms.items()}


def loss_forms(name: str, *arguments: Any) -> Forms:
    from fastuda.kernels import fused_losses
    from fastuda.losses import plain

    return gradient_forms(getattr(fused_losses, name), getattr(plain, name), *arguments)


def _measure(form: str, call: Callable[[], Tensor]) -> Row:
    if not GPU:
        timer = Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads())
        return {"ms": None if form == "triton" else 1000 * timer.blocked_autorange(min_run_time=0.1).median}
    from triton.testing import do_bench, do_bench_cudagraph

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    row = {"peak_mb": (torch.cuda.max_memory_allocated() - before) / 1e6, "ms": do_bench(call, return_mode="median")}
    # Inside a CUDA graph, as in training, Python and launches cost nothing.
    return row | ({} if form in ("faiss", "pillow") else {"graph_ms": do_bench_cudagraph(call, return_mode="median")})


def measure(benchmark: Benchmark, shape: Shape) -> list[Row]:
    torch.manual_seed(0)
    rows, expected = [], None
    for form, call in benchmark.forms(*shape).items():
        row: Row = {benchmark.axes: " x ".join(map(str, shape)), "form": form}
        try:
            result = call().float()
            expected = result if expected is None else expected
            if not (result - expected).norm() <= benchmark.tolerance * expected.norm():
                raise SystemExit(f"{form} disagrees with {rows[0]['form']} at {shape}.")
            row |= _measure(form, call)
        except torch.OutOfMemoryError:
            row["note"] = "out of memory"
        if rows and row.get("ms") and rows[0].get("ms"):
            row["lead"] = row["ms"] / rows[0]["ms"]
            row["note"] = f"{rows[0]['form']} loses" if row["lead"] < 1 else ""
        rows.append(row)
    return rows


def plot(name: str, axes_name: str, rows: list[Row], hardware: str, file: Path) -> None:
    from matplotlib.figure import Figure

    shapes, forms = (list(dict.fromkeys(row[key] for row in rows)) for key in (axes_name, "form"))
    titles = {"ms": "time, ms", "graph_ms": "time in a CUDA graph, ms", "peak_mb": "peak memory, MB"}
    panels = {key: title for key, title in titles.items() if any(row.get(key) for row in rows)}
    figure = Figure((3 + 3.5 * len(panels), 2 + 0.3 * len(shapes)), layout="constrained")
    for axes, (key, title) in zip(
        figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels.items(), strict=True
    ):
        for number, form in enumerate(forms):
            if points := [
                (row[key], shapes.index(row[axes_name])) for row in rows if row["form"] == form and row.get(key)
            ]:
                axes.plot(*zip(*points, strict=True), "osD^"[number], color=f"C{number}", label=form)
        axes.set(
            xscale="log", xlabel=title, yticks=range(len(shapes)), yticklabels=shapes, ylim=(len(shapes) - 0.5, -0.5)
        )
        axes.grid(axis="y", alpha=0.3)
    figure.axes[0].set_ylabel(axes_name)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(forms))
    figure.suptitle(f"{name} on {hardware}")
    figure.savefig(file, dpi=120)
