from pathlib import Path
from typing import Annotated

from typer import Option

import fastuda
from fastuda.cli import options
from fastuda.runtime.text import printable


def export(
    run: options.RunFolder,
    out: Annotated[Path | None, Option(help="Default: RUN/model.onnx.")] = None,
) -> None:
    """Write the model as ONNX, with its preprocessing and class names."""
    print(printable(f"Wrote {fastuda.load(run).export(out)}"))
