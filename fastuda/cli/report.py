from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fastuda
from fastuda.runtime.text import printable


def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="One run, several to compare, or a sweep's folder.")],
    out: Annotated[Path | None, Option(help="Default: RUN/report.html, or ./report.html for several runs.")] = None,
) -> None:
    """Write one self-contained HTML page about what happened."""
    print(printable(f"Wrote {fastuda.report(*runs, out=out)}"))
