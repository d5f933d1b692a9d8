from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fastuda
from fastuda.cli import options
from fastuda.runtime.text import printable


def predict(
    run: options.RunFolder,
    images: Annotated[Path, Argument(help="A folder, a table, shards, Parquet or one image.")],
    out: Annotated[Path, Option(help="The CSV file to write.")] = Path("predictions.csv"),
    top_k: Annotated[int, Option(help="Rows an image, likeliest class first.")] = 1,
    abstain: Annotated[bool, Option("--abstain", help="Leave the label empty where it is in doubt.")] = False,
    root: options.Root = None,
    replace_prefix: options.ReplacePrefix = None,
    device: options.Device = "auto",
    precision: options.Precision = "fp32",
) -> None:
    """Classify images into a CSV file of path, label and confidence."""
    rows = fastuda.load(run).write_predictions(
        images,
        out,
        top_k,
        abstain=abstain,
        root=root,
        replace_prefix=replace_prefix or (),
        device=device,
        precision=precision,
    )
    print(printable(f"Wrote {rows:,} predictions to {out}."))
