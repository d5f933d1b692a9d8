"""Parquet files, with paths or the images' bytes in a column."""

import json
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from fastuda.data.encoding import encode
from fastuda.data.index import Index
from fastuda.data.readers.columns import Origin
from fastuda.data.readers.finding import Finder
from fastuda.data.readers.tables import Table, read_table
from fastuda.data.samples import Container, Sample, file_stamp
from fastuda.runtime.errors import FastudaError, one_line
from fastuda.runtime.libraries import require

# Parquet is read a row group at a time. The latest groups are kept, up to this size or the last one alone.
KEPT_BYTES = 2**28


@contextmanager
def _opened(file: Path, footer: Any = None) -> Iterator[Any]:
    from pyarrow import ArrowException
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(file, metadata=footer, pre_buffer=False, buffer_size=2**20) as opened:
            yield opened
    except (ArrowException, OSError) as error:
        raise FastudaError(f"{file} is damaged or not a Parquet file ({one_line(error).rstrip('.')}).") from error


class _Column(NamedTuple):
    """In one state of its file."""

    file: Path
    heading: str
    stamp: object

    def read(self, place: tuple[int, int]) -> bytes:
        return encode(_row_groups.get(self, place[0])[place[1]].as_py())


@lru_cache(maxsize=8)
def _footer(column: _Column) -> Any:
    with _opened(column.file) as opened:
        return opened.metadata


class _RowGroups:
    def __init__(self) -> None:
        self.kept: OrderedDict[tuple[_Column, int], Any] = OrderedDict()
        self.bytes, self.lock = 0, threading.Lock()

    def get(self, column: _Column, number: int) -> Any:
        with self.lock:
            if (column, number) not in self.kept:
                with _opened(column.file, _footer(column)) as opened:
                    self.kept[column, number] = opened.read_row_group(number, [column.heading])[column.heading]
                self.bytes += self.kept[column, number].nbytes
                while len(self.kept) > 1 and self.bytes > KEPT_BYTES:
                    self.bytes -= self.kept.popitem(last=False)[1].nbytes
            return self.kept[column, number]


_row_groups = _RowGroups()


def _lacks_no_bytes(group: Any, heading: str) -> bool:
    """From a row group's statistics, which spare reading it."""
    columns = map(group.column, range(group.num_columns))
    found = [each.statistics for each in columns if each.path_in_schema in (heading, f"{heading}.bytes")]
    return len(found) == 1 and found[0] is not None and found[0].has_null_count and not found[0].null_count


def _images(files: Sequence[Path], heading: str) -> Iterator[str]:
    """A Hugging Face image without bytes is a path, since the table's time stamp says nothing of that file."""
    for file in files:
        column = _Column(file, heading, file_stamp(str(file)))
        container, metadata, rows = Container(str(file), column.read, (heading, column.stamp)), _footer(column), count()
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            values = None if _lacks_no_bytes(group, heading) else _row_groups.get(column, number)
            for row in range(group.num_rows):
                sample, value = Sample.of(container, next(rows), (number, row)), values and values[row].as_py()
                yield value["path"] or sample if isinstance(value, dict) and value["bytes"] is None else sample


def _values(files: Sequence[Path], heading: str) -> Iterator[Any]:
    for file in files:
        with _opened(file) as opened:
            yield from opened.read([heading])[heading].to_pylist()


def _class_names(schema: Any) -> dict[str, list[str]]:
    """As Hugging Face stores them."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {heading: list(map(str, each["names"])) for heading, each in features.items() if "names" in each}
    return {}


def read_parquet(name: str, files: Sequence[Path], find: Finder, labels: bool) -> Index:
    require("pyarrow")
    first: dict[str, Any] = {}
    rows, layout = 0, None
    for file in files:
        with _opened(file) as opened:
            own = set(opened.schema_arrow.names), _class_names(opened.schema_arrow)
            if (layout := layout or own) != own:
                raise FastudaError(f"{file} has other columns or class names than {files[0]}. Give files of one table.")
            if opened.metadata.num_rows and not rows:
                for record in next(opened.iter_batches(16)).to_pylist():  # the very first may have empty cells
                    first = record | {heading: value for heading, value in first.items() if value is not None}
            rows += opened.metadata.num_rows
    first.pop("__index_level_0__", None)  # pandas' row numbers
    columns, images = partial(_values, files), partial(_images, files)
    return read_table(Table(Origin(name, "row"), rows, first, columns, images, own[1]), find, labels)
