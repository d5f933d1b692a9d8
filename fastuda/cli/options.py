"""Arguments that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastuda.runtime.errors import FastudaError

RunFolder = Annotated[Path, Argument(metavar="RUN", help="The --out folder of `fastuda train`.")]
Sources = Annotated[list[Path] | None, Option(help="Labelled images: folders, a table, shards or Parquet. Repeatable.")]
Plugins = Annotated[list[str] | None, Option(metavar="MODULE|FILE", help="Your own terms and methods. Repeatable.")]
Root = Annotated[Path | None, Option(help="Folder that a list's relative paths start from. Default: the list's own.")]
ReplacePrefix = Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Rewrite the start of a list's paths.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or mps.")]
Precision = Annotated[str, Option(help="fp32, or for speed bf16, fp16 or auto.")]
Backbone = Annotated[str | None, Option(help="A timm model name. Default: ResNet-50, or DINOv2-small if frozen.")]
Weights = Annotated[Path | None, Option(help="The backbone's weights from a file, for offline use.")]
ImageSize = Annotated[str | None, Option(metavar="N|HxW", help="The crop's size in pixels. Default: 224.")]
Steps = Annotated[int | None, Option(help="Default: 10,000, or 1,500 with a frozen backbone.")]
Freeze = Annotated[bool, Option("--freeze-backbone", help="Extract features once and train only the head.")]
Unlabelled = Annotated[bool, Option("--unlabelled-target", help="The target's subfolders or labels are not classes.")]
Overrides = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting, such as ncl.k=3.")]


def say_last_wins(setting: str) -> None:
    from fastuda.runtime.console import warn

    warn(f"{setting} is given more than once. The last value is used.")


def settings(overrides: list[str] | None, **options: Any) -> dict[str, Any]:
    """The options that were given, under `--set`'s values."""
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    for override in overrides or ():
        key, equals, value = override.partition("=")
        key = key.strip().replace("-", "_")
        if not equals or key in ("out", "resume", "plugin"):
            raise FastudaError(f"--set takes a setting as KEY=VALUE, not {override!r}.")
        if key in given and key in ("source", "target", "test"):
            raise FastudaError(f"{key} is given more than once, and takes one value.")
        if key in given:
            say_last_wins(key)
        given[key] = value.strip()
    return given


def list_words(root: Path | None, replace_prefix: Sequence[str] | None) -> list[object]:
    """The options that another command needs to read the same lists."""
    swaps = [word for swap in replace_prefix or () for word in ("--replace-prefix", swap)]
    return [*(("--root", root) if root else ()), *swaps]
