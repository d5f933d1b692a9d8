"""`fastuda.check`: what a source and a target hold, before any training."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo

from fastuda.config import Config, make_config
from fastuda.console import progress
from fastuda.data.cache import fingerprint
from fastuda.data.images import Decoder, decode, read_each, stored_size
from fastuda.data.index import UNLABELLED, Integers
from fastuda.data.reader import PathLike, read_task
from fastuda.errors import FastudaError, UnreadableImages, machine_errors
from fastuda.pipelines.plan import Planner, Views
from fastuda.pipelines.torch_loader import apply_plan
from fastuda.storage import atomic

SHEET_COLUMNS = 8
SHEET_CELL = 160
SHEET_ROWS = ("source, weak view", "target, weak view", "target, strong view")
COMPARED_SIDE = 32


@dataclass(frozen=True)
class Findings:
    counts: dict[str, tuple[int, int]]  # class: images in the source and in the target
    unlabelled: int  # target images
    unreadable: dict[str, str]  # path: cause
    duplicates: list[tuple[str, str]]  # a source image and a target image with the same pixels
    sheet: Path | None


def check(
    source: PathLike,
    target: PathLike,
    sheet: PathLike | None = "views.png",
    *,
    root: PathLike | None = None,
    replace_prefix: Sequence[str] = (),
    unlabelled_target: bool = False,
    image_size: int = 224,
) -> Findings:
    """Read both domains as `train` would, decode every image, and draw a sheet of training views."""
    places = {"source": source, "target": target, "root": root, "replace_prefix": replace_prefix}
    config = make_config(places | {"unlabelled_target": unlabelled_target, "image_size": image_size})
    if sheet and Path(sheet).exists() and not _is_sheet(Path(sheet)):
        raise FastudaError(f"{sheet} exists and is not a sheet of views. Give another --sheet.")
    with machine_errors():
        task = read_task(config)
        unreadable: dict[str, str] = {}
        source_pixels, target_pixels = (_pixel_hashes(index.paths, unreadable) for index in (task.source, task.target))
        drawn = Path(sheet) if sheet and source_pixels and target_pixels else None
        if drawn:
            _draw_sheet(list(source_pixels), list(target_pixels), config, drawn)

    names = task.truth.names if task.truth else task.classes.names
    target_labels = task.truth.labels if task.truth else task.target.labels

    def count(labels: Integers) -> list[int]:
        return list(map(int, np.bincount(labels[labels != UNLABELLED], minlength=len(names))))

    counts = dict(zip(names, zip(count(task.source.labels), count(target_labels), strict=True), strict=True))
    in_source = {pixels: path for path, pixels in source_pixels.items()}
    duplicates = [(in_source[pixels], path) for path, pixels in target_pixels.items() if pixels in in_source]
    return Findings(counts, int((target_labels == UNLABELLED).sum()), unreadable, duplicates, drawn)


def _pixel_hashes(paths: list[str], unreadable: dict[str, str]) -> dict[str, str]:
    hashes: dict[str, str] = {}

    def note(path: str) -> None:
        hashes[path] = fingerprint(decode(path, COMPARED_SIDE))

    with progress("Decoding images", len(paths), "images") as advance:
        for start in range(0, len(paths), 256):
            try:
                read_each(note, paths[start : start + 256])
            except UnreadableImages as error:
                unreadable |= error.reasons
            advance(len(paths[start : start + 256]))
    return {path: hashes[path] for path in paths if path in hashes}


def _is_sheet(file: Path) -> bool:
    with file.open("rb") as content:
        return b"Software\0fastuda" in content.read(100)


def _draw_sheet(source: list[str], target: list[str], config: Config, file: Path) -> None:
    paths, size, caption = source + target, config.image_size, 24
    rows = np.split(np.arange(len(paths)), [len(source)])
    plan = Planner(rows[0], rows[1], SHEET_COLUMNS, size, config.augment, config.seed).step(0, Views.STRONG_TARGET).plan
    views = apply_plan(list(Decoder()([paths[row] for row in plan.rows], stored_size(size))), plan, size)
    pitch = SHEET_CELL + 4
    sheet = Image.new("RGB", (SHEET_COLUMNS * pitch + 4, len(SHEET_ROWS) * (pitch + caption)), "#222")
    for row, title in enumerate(SHEET_ROWS):
        top = row * (pitch + caption)
        ImageDraw.Draw(sheet).text((4, top + 3), title, "white", font_size=15)
        for column, view in enumerate(views[row * SHEET_COLUMNS :][:SHEET_COLUMNS]):
            sheet.paste(Image.fromarray(view).resize((SHEET_CELL, SHEET_CELL)), (4 + column * pitch, top + caption))
    mark = PngInfo()
    mark.add_text("Software", "fastuda")
    with atomic(file) as partial:
        sheet.save(partial, "PNG", pnginfo=mark)
