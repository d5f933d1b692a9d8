"""`fastuda.check`: what a source and a target hold, before any training."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from PIL.PngImagePlugin import PngInfo

from fastuda.data.cache import fingerprint
from fastuda.data.files import sample_span, under_two_classes
from fastuda.data.images import decode, read_each
from fastuda.data.index import UNLABELLED, Integers
from fastuda.data.memory import Data
from fastuda.data.ranges import Range, fit_together
from fastuda.loaders.streams import Planner
from fastuda.loaders.torch_loader import apply_plan
from fastuda.methods.streams import Views, datasets
from fastuda.models.preprocessing import Size, stored_size
from fastuda.recipes.settings import Config, make_config
from fastuda.runtime.console import progress
from fastuda.runtime.errors import FastudaError, UnreadableImages, machine_errors
from fastuda.runtime.outputs import Output
from fastuda.runtime.storage import PathLike, user_path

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
    conflicts: list[tuple[str, str]]  # two images of one domain with the same pixels and different classes


def check(
    source: Data,
    target: Data,
    sheet: PathLike | None = "views.png",
    *,
    root: PathLike | None = None,
    replace_prefix: Sequence[str] = (),
    unlabelled_target: bool = False,
    image_size: Size | str = 224,
) -> Findings:
    """Read both domains as `train` would, decode every image, and draw a sheet of training views."""
    places = {"source": source, "target": target, "root": root, "replace_prefix": replace_prefix}
    config = make_config(places | {"unlabelled_target": unlabelled_target, "image_size": image_size})
    with machine_errors():
        output = _sheet_output(user_path(sheet), config) if sheet else None
        task = config.read_task()
        sources = task.source
        assert sources
        ranges = fit_together(*(sample_span(index.paths)[0] for index in (sources, task.target)))
        unreadable: dict[str, str] = {}
        source_pixels = _pixel_hashes(sources.paths, ranges[0], unreadable)
        target_pixels = _pixel_hashes(task.target.paths, ranges[1], unreadable)
        if output and source_pixels and target_pixels:
            _draw_sheet(list(source_pixels), list(target_pixels), ranges, config, output)

    names = task.truth.names if task.truth else task.classes.names
    target_labels = task.truth.labels if task.truth else task.target.labels

    def count(labels: Integers) -> list[int]:
        return list(map(int, np.bincount(labels[labels != UNLABELLED], minlength=len(names))))

    counts = dict(zip(names, zip(count(sources.labels), count(target_labels), strict=True), strict=True))
    in_source = {pixels: path for path, pixels in source_pixels.items()}
    return Findings(
        counts,
        int((target_labels == UNLABELLED).sum()),
        unreadable,
        [(in_source[pixels], path) for path, pixels in target_pixels.items() if pixels in in_source],
        Path(os.path.expanduser(sheet)) if sheet and source_pixels and target_pixels else None,
        _conflicts(sources.paths, sources.labels, source_pixels)
        + _conflicts(task.target.paths, target_labels, target_pixels),
    )


def _pixel_hashes(paths: list[str], value_range: Range | None, unreadable: dict[str, str]) -> dict[str, int]:
    hashes: dict[str, int] = {}

    def note(path: str) -> None:
        hashes[path] = int(fingerprint(decode(path, COMPARED_SIDE, value_range))[:16], 16)

    with progress("Decoding images", len(paths), "images") as advance:
        for start in range(0, len(paths), 256):
            try:
                read_each(note, paths[start : start + 256])
            except UnreadableImages as error:
                unreadable |= error.reasons
            advance(len(paths[start : start + 256]))
    return {path: hashes[path] for path in paths if path in hashes}


def _conflicts(paths: list[str], labels: Integers, hashes: dict[str, int]) -> list[tuple[str, str]]:
    rows = [row for row, path in enumerate(paths) if path in hashes]
    pairs = under_two_classes(np.array([hashes[paths[row]] for row in rows], np.uint64), labels[rows])
    return sorted((paths[rows[first]], paths[rows[second]]) for first, second in pairs)


def _sheet_output(sheet: Path, config: Config) -> Output:
    def is_sheet(file: Path) -> bool:
        with file.open("rb") as content:
            return b"Software\0fastuda" in content.read(100)

    output = Output(sheet, "a sheet of views", is_sheet, "--sheet")
    output.check()
    for data in (each for each in (*config.sources, config.target) if isinstance(each, Path)):
        if sheet.is_relative_to(data) or sheet.resolve().is_relative_to(data.resolve()):
            raise FastudaError(f"{sheet} would count as one of the images of {data}. Give a --sheet outside the data.")
    return output


def _draw_sheet(
    source: list[str], target: list[str], ranges: Sequence[Range | None], config: Config, output: Output
) -> None:
    paths, size, caption = source + target, config.image_size, 24
    rows = np.split(np.arange(len(paths)), [len(source)])
    planner = Planner(datasets(*rows), SHEET_COLUMNS, size, config.augment, config.seed)
    plan = planner.over(Views.STRONG_TARGET.streams)(0).plan
    images = [decode(paths[row], stored_size(size), ranges[row >= len(source)]) for row in plan.rows.tolist()]
    views = apply_plan(images, plan, size)
    pitch = SHEET_CELL + 4
    sheet = Image.new("RGB", (SHEET_COLUMNS * pitch + 4, len(SHEET_ROWS) * (pitch + caption)), "#222")
    for row, title in enumerate(SHEET_ROWS):
        top = row * (pitch + caption)
        ImageDraw.Draw(sheet).text((4, top + 3), title, "white", font_size=15)
        for column, view in enumerate(views[row * SHEET_COLUMNS :][:SHEET_COLUMNS]):
            cell = ImageOps.contain(Image.fromarray(view), (SHEET_CELL, SHEET_CELL))
            sheet.paste(cell, (4 + column * pitch, top + caption))
    mark = PngInfo()
    mark.add_text("Software", "fastuda")
    with output.writing() as partial:
        sheet.save(partial, "PNG", pnginfo=mark)
