from typing import Annotated

from typer import Option

import fastuda
from fastuda.runtime.text import printable


def cache(clear: Annotated[bool, Option("--clear", help="Empty it. Later runs fill it again.")] = False) -> None:
    """Show where the cache of images and features is, its size and its limit."""
    from rich.filesize import decimal

    usage = fastuda.cache(clear)
    print(f"Folder: {printable(usage.folder)} (set by FASTUDA_CACHE)")
    print(f"Size:   {decimal(usage.bytes)}")
    print(f"Limit:  {decimal(usage.limit)} (set by FASTUDA_CACHE_LIMIT)")
