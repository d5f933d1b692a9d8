"""Run the microbenchmarks: all of them, or those named."""

from importlib import import_module
from pathlib import Path
from typing import Annotated

import harness
import typer
from tabulate import tabulate
from typer import Argument, Option

from fastuda.api.doctor import describe_machine
from fastuda.runtime.storage import write_json

NAMES = ["instance_correlation", "cross_correlation", "mcc", "leco", "batch_norm", "max_pool", "augment", "knn"]


def main(
    names: Annotated[list[str] | None, Argument(help=", ".join(NAMES))] = None,
    brief: Annotated[bool, Option("--brief", help="Only each headline shape.")] = False,
    all_shapes: Annotated[bool, Option("--all-shapes", help="Even without a GPU. Meant for knn.")] = False,
    json: Path | None = None,
    plot: Annotated[bool, Option(help="Write NAME.png into --plots.")] = True,
    plots: Path = Path(),
) -> None:
    machine = describe_machine()
    results: dict[str, object] = {"hardware": machine}
    for name in names or NAMES:
        benchmark = import_module(name).BENCHMARK
        shapes = benchmark.shapes[: 1 if brief else None] if harness.GPU or all_shapes else [benchmark.smoke]
        rows = results[name] = [row for shape in shapes for row in harness.measure(benchmark, shape)]
        print(f"\n{name}\n{tabulate(rows, 'keys', 'github', floatfmt='.3g', missingval='-')}")
        if json:
            write_json(json, results)
        if plot:
            hardware = machine["gpu" if harness.GPU else "processor"]
            harness.plot(name, benchmark.axes, rows, hardware, plots / f"{name}.png")


if __name__ == "__main__":
    typer.run(main)
