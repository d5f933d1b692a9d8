"""Images that are not files. Wherever fastuda takes the path of an image, it takes a `Sample` too."""

import io
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, Self


class Container(NamedTuple):
    """Holds images: a shard, a table, a data set. `read` gives the encoded bytes at a place, from any thread."""

    name: str
    read: Callable[[Any], bytes]
    stamp: object = None  # changes whenever the bytes may have; None if nothing vouches for them


class Sample(str):
    """The name of an image, `container/member`, together with the way to its bytes."""

    __slots__ = ("container", "place")
    container: Container
    place: Any

    @classmethod
    def of(cls, container: Container, member: object, place: Any) -> Self:
        sample = cls(f"{container.name}/{member}")
        sample.container, sample.place = container, place
        return sample

    @property
    def member(self) -> str:
        return self[len(self.container.name) + 1 :]

    def read(self) -> bytes:
        return self.container.read(self.place)

    def fetched(self) -> "Sample":
        """The same sample with its bytes at hand, for those who need them twice."""
        return self.of(self.container._replace(read=bytes), self.member, self.read())


def open_bytes(path: str) -> io.BytesIO | io.BufferedReader:
    return io.BytesIO(path.read()) if isinstance(path, Sample) else open(path, "rb")


def folder_of(path: str) -> str:
    """A container is no folder: a shard that happens to hold one class does not name it."""
    return (path.member if isinstance(path, Sample) else path).rpartition("/")[0]


def file_stamp(path: str) -> object:
    with suppress(OSError):
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None  # reading the file names the cause


def any_sample(paths: Iterable[str]) -> bool:
    return any(isinstance(path, Sample) for path in paths)
