from pathlib import Path
from typing import Annotated

from typer import Option

import fastuda
from fastuda.cli import options


def demo(
    out: Annotated[Path | None, Option(help="Keep the images and runs in this new folder.")] = None,
    seed: int = 0,
    method: Annotated[str | None, Option(help="The method to set beside source-only. Default: ncl+mcc.")] = None,
    steps: Annotated[int | None, Option(help="Steps of each run. Default: 2,000.")] = None,
) -> None:
    """Adapt from printed to handwritten digits, with no download."""
    from fastuda.cli.show import show_table

    accuracy = fastuda.demo(**options.settings(None, out=out, seed=seed, method=method, steps=steps))
    source_only, adapted = accuracy.values()
    rows = [["source only", f"{source_only:.1f}%"], [f"adapted ({list(accuracy)[1]})", f"{adapted:.1f}%"]]
    show_table(["Printed to handwritten digits", "Accuracy"], [*rows, ["gain", f"{adapted - source_only:+.1f}"]])
