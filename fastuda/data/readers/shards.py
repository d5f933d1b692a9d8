"""WebDataset shards. Only their headers and labels are read here; an image is read from its offset when needed."""

import json
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fastuda.data.index import SUFFIXES, Index, check_image_count
from fastuda.data.readers.columns import LABEL_HEADINGS, Origin, names_any
from fastuda.data.readers.finding import Finder
from fastuda.data.readers.folders import index_tree, is_hidden
from fastuda.data.readers.tables import Table, cell_text, read_table
from fastuda.data.samples import Container, Sample, file_stamp
from fastuda.runtime.console import progress
from fastuda.runtime.errors import FastudaError, one_line

COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
MAX_LABEL_BYTES = 2**24

# A member's offset and size.
Extent = tuple[int, int]


def _read(shard: Path, extent: Extent) -> bytes:
    with shard.open("rb") as file:
        file.seek(extent[0])
        return file.read(extent[1])


def _members(shard: Path) -> dict[str, Extent]:
    if shard.name.lower().endswith(COMPRESSED):
        raise FastudaError(f"{shard} is compressed, so its images cannot be read in place. Decompress it to a .tar.")
    members: dict[str, Extent] = {}
    try:
        with tarfile.open(shard, "r:") as archive:
            for member in (each for each in archive if not each.isdir()):
                if member.name in members:
                    raise FastudaError(f"{shard} holds {member.name} twice. Give each sample a key of its own.")
                if member.islnk() and member.linkname in members:
                    members[member.name] = members[member.linkname]
                elif member.isfile() and not member.issparse():
                    members[member.name] = member.offset_data, member.size
                else:
                    raise FastudaError(f"{shard}: {member.name} is no plain file. Pack it with `tar --dereference`.")
            # tarfile takes a broken or missing header for the end, which would lose the rest in silence.
            if _read(shard, (archive.offset, tarfile.BLOCKSIZE)) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end")
    except tarfile.TarError as error:
        raise FastudaError(f"{shard} is damaged, cut short or not a plain tar file ({one_line(error)}).") from error
    return members


def _label_cells(part: Sample) -> dict[str, str]:
    """The columns that a part of a sample adds to its row."""
    field = part.rpartition("/")[2].partition(".")[2].lower().removesuffix(".txt")
    if field not in ("cls", "json") and not names_any([field], LABEL_HEADINGS):
        return {}
    try:
        if part.place[1] > MAX_LABEL_BYTES:
            raise ValueError("it is too large")
        text = part.read().decode("utf-8-sig")
        value = json.loads(text) if field == "json" else {"class_id" if field == "cls" else field: text}
    except (ValueError, RecursionError) as error:
        raise FastudaError(f"Cannot read the label in {part}: {one_line(error)}.") from error
    return {key: cell_text(cell) for key, cell in (value if isinstance(value, dict) else {field: value}).items()}


def _records(shard: Path, labels: bool) -> Iterator[tuple[Sample, dict[str, str]]]:
    """Members whose names agree up to the first dot are the parts of one sample."""
    container = Container(str(shard), partial(_read, shard), file_stamp(str(shard)))
    samples: dict[tuple[str, ...], list[Sample]] = defaultdict(list)
    for name, extent in _members(shard).items():
        steps = [step for step in name.split("/") if step not in ("", ".")]
        if steps and not any(map(is_hidden, steps)):
            samples[*steps[:-1], steps[-1].partition(".")[0]].append(Sample.of(container, "/".join(steps), extent))
    for parts in samples.values():
        images = [part for part in parts if part.lower().endswith(SUFFIXES)]
        if len(images) > 1:
            raise FastudaError(f"{shard}: {images[0].member} and {images[1].member} are one sample. Keep one image.")
        if images:
            yield images[0], {key: cell for part in parts if labels for key, cell in _label_cells(part).items()}
        elif label := next((part for part in parts if part.lower().endswith(".cls")), None):
            raise FastudaError(f"{shard}: {label.member} has no image beside it.")


def read_shards(name: str, shards: Sequence[Path], find: Finder, labels: bool) -> Index:
    """Without a label among the samples' parts, folders inside the shards count as they do on disk."""
    images: list[Sample] = []
    cells: list[dict[str, str]] = []
    with progress("Indexing shards", len(shards), "shards") as advance:
        for shard in shards:
            for image, record in _records(shard, labels):
                images.append(image)
                cells.append(record)
            check_image_count(name, len(images))
            advance(1)
    if not any(cells):
        return index_tree(Path(name), list(images), [tuple(image.member.split("/")[:-1]) for image in images])
    first: dict[str, Any] = {heading: "" for record in cells for heading in record} | {"image": images[0]}
    table = Table(
        Origin(name, "sample"), len(images), first, lambda key: (each.get(key) for each in cells), lambda _: images
    )
    return read_table(table, find, labels)
