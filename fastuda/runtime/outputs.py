"""Files that fastuda writes where the user says. Only its own earlier output, as it left it, is ever replaced."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fastuda.runtime.errors import FastudaError
from fastuda.runtime.storage import atomic, cache_home


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


@dataclass(frozen=True)
class Output:
    """A hash of each output is kept beside the cache. Where there is none, `resembles` judges by the file's form."""

    path: Path
    kind: str
    resembles: Callable[[Path], bool]
    option: str = "--out"

    @property
    def _record(self) -> Path:
        return cache_home() / "written" / hashlib.sha256(os.fsencode(self.path.resolve())).hexdigest()

    def check(self) -> None:
        if not self.path.exists() or (self.path.is_file() and not self.path.stat().st_size):
            return
        if not self.path.is_file() or not self.resembles(self.path):
            raise FastudaError(f"{self.path} exists and is not {self.kind}. Remove it, or give another {self.option}.")
        if os.path.isfile(self._record) and self._record.read_text() != _digest(self.path):
            raise FastudaError(
                f"{self.path} has changed since fastuda wrote it. Remove it, or give another {self.option}."
            )

    @contextmanager
    def writing(self) -> Iterator[Path]:
        self.check()
        with atomic(self.path.resolve()) as partial:  # through a link, not over it
            yield partial
            self.check()  # writing can take hours
            with suppress(OSError):
                self._record.unlink()
        with suppress(OSError):
            self._record.parent.mkdir(parents=True, exist_ok=True)
            self._record.write_text(_digest(self.path))
