import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fastuda
from fastuda.cli import options


def evaluate(
    run: options.RunFolder,
    data: Annotated[Path, Argument(help="Labelled images.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of a table.")] = False,
    root: options.Root = None,
    replace_prefix: options.ReplacePrefix = None,
    device: options.Device = "auto",
    precision: options.Precision = "fp32",
) -> None:
    """Measure a run's accuracy on labelled images."""
    from fastuda.cli.show import show_evaluation

    metrics = fastuda.load(run).evaluate(
        data, root=root, replace_prefix=replace_prefix or (), device=device, precision=precision
    )
    if as_json:
        print(json.dumps(metrics, indent=2))
    else:
        show_evaluation(metrics)
