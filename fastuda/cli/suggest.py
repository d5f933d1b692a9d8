from pathlib import Path
from typing import Annotated

from typer import Option

import fastuda
from fastuda.cli import options
from fastuda.runtime.text import command, printable


def suggest(
    run: options.RunFolder,
    count: Annotated[int, Option(help="How many images you will label.")] = 50,
    out: Annotated[Path, Option(help="The CSV file to write.")] = Path("labels.csv"),
) -> None:
    """List the target images that are most worth labelling."""
    opened = fastuda.load(run)
    picks = opened.suggest(count, out)
    print(printable(f"Wrote {len(picks):,} images to {out}, best first. Fill in the labels that you know."))
    recipe = opened.files.config_file
    print(f"Next: {command('train', '--recipe', recipe, '--target-labels', out, '--out', f'{run}-labelled')}")
