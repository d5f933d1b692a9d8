"""Keeps each benchmark's current table in bench/results/. Run this file to copy them into the docs."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

from checkout import ROOT
from tabulate import tabulate
from typer import Option

RESULTS = ROOT / "bench" / "results"
BLOCK = re.compile(r"(?<=<!-- results: )([\w-]+) -->\n.*?(?=<!-- end -->)", re.DOTALL)
Save = Annotated[bool, Option("--save", help="Keep the tables in bench/results/, as the project's current figures.")]


def show(name: str, headings: Sequence[str], rows: Iterable[Sequence[object]], save: bool) -> None:
    """Floats get one decimal; a cell that needs another form is given as text."""
    from fastuda.api.doctor import describe_machine

    cells = [[round(cell, 1) + 0.0 if isinstance(cell, float) else cell for cell in row] for row in rows]
    words = (Path(word).name if word.startswith("/") else word for word in sys.argv[1:] if word != "--save")
    command = " ".join(["python", f"bench/{Path(sys.argv[0]).name}", *words])
    table = {
        "format_version": 1,
        "command": command,
        "machine": describe_machine(),
        "headings": headings,
        "rows": cells,
    }
    print(f"\n{markdown(table)}", flush=True)
    if save:
        lines = (f"{json.dumps(key)}: {json.dumps(value)}".replace("], [", "],\n  [") for key, value in table.items())
        (RESULTS / f"{name}.json").write_text("{" + ",\n ".join(lines) + "}\n")


def markdown(table: dict) -> str:
    return tabulate(table["rows"], table["headings"], "github", disable_numparse=True) + "\n"


def block(name: str) -> str:
    table = json.loads((RESULTS / f"{name}.json").read_text())
    machine = table["machine"]
    hardware = machine["processor"] if machine["gpu"] == "none" else machine["gpu"]
    return (
        f"{name} -->\n\n{markdown(table)}\n<sub>`{table['command']}`, on {hardware}, torch {machine['torch']}</sub>\n\n"
    )


def filled(page: str) -> str:
    """The page, with a table between each `<!-- results: NAME -->` and the next `<!-- end -->`."""
    return BLOCK.sub(lambda found: block(found[1]), page)


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


if __name__ == "__main__":
    for file in pages():
        file.write_text(filled(file.read_text()))
