"""The named methods on Office-31, with a frozen ResNet-50. See docs/accuracy.md."""

from pathlib import Path
from typing import Annotated

import checkout  # noqa: F401
import typer
from tables import Save, show

import fastuda

METHODS = "source,auto,ncl,ncl+infomax,mcc,mcc+leco,infomax,shot,can,daln,mcd,adda"


def main(office31: Path, out: Annotated[Path, typer.Option()], methods: str = METHODS, save: Save = False) -> None:
    results = fastuda.sweep(recipe="office31", data=office31, freeze_backbone=True, methods=methods.split(","), out=out)
    (_, *tasks, _, _), *lines = results.table()
    headings = [" to ".join(name[0].upper() for name in task.split(":")) for task in tasks]
    # The published figures, in brackets and in the last column, are for fine-tuning.
    rows = [[f"`{method}`", *(cell.split()[0] for cell in cells)] for method, *cells, _ in lines]
    show("named-methods", ["Method", *headings, "Mean"], rows, save)


if __name__ == "__main__":
    typer.run(main)
