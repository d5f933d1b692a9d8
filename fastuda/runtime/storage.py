"""Files that appear whole or not at all, and versioned tensor files."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastuda.runtime.errors import FastudaError
from fastuda.runtime.interrupts import removed_on_ctrl_c

if TYPE_CHECKING:
    from torch import Tensor

PathLike = str | os.PathLike[str]


def user_path(path: PathLike) -> Path:
    """Absolute, with `~` expanded. A name such as `~notes`, which is no user's, stays as it is."""
    return Path(os.path.expanduser(path)).absolute()


def utf8_path(path: Path) -> Path:
    """For a path that goes into config.toml or to safetensors, both of which take only UTF-8."""
    if re.search("[\ud800-\udfff]", str(path)):
        raise FastudaError(f"The path {path} is not UTF-8. Rename it, or give a link to it.")
    return path


def cache_home() -> Path:
    default = user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fastuda"
    return user_path(os.environ.get("FASTUDA_CACHE") or default)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once the block has written it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with removed_on_ctrl_c(partial):
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def check_version(path: Path, found: object, supported: int) -> None:
    if found not in range(1, supported + 1):
        raise FastudaError(f"{path} has format version {found}, and this fastuda reads up to {supported}. Upgrade it.")


def read_json(path: Path, version: int) -> dict[str, Any]:
    try:
        value: dict[str, Any] = json.loads(path.read_bytes())
    except ValueError as error:
        raise FastudaError(f"{path} is damaged: {error}.") from error
    check_version(path, value.get("format_version"), version)
    return value


class DamagedFile(FastudaError):
    """A tensor file that is cut short or fails its checksum."""


def _checksum(tensors: Mapping[str, "Tensor"], header: Mapping[str, Any]) -> int:
    import zlib

    import torch

    value = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    for name in sorted(tensors):
        value = zlib.crc32(f"{name}{tensors[name].shape}{tensors[name].dtype}".encode(), value)
        value = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, value)
    return value


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"], version: int, header: Mapping[str, Any]) -> None:
    """Write a safetensors file whose one metadata entry holds the version, the header and a checksum."""
    from safetensors.torch import save

    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    entry = {"format_version": version, **header}
    entry["checksum"] = _checksum(plain, entry)
    with atomic(path) as partial:
        partial.write_bytes(save(plain, {"fastuda": json.dumps(entry)}))


def read_tensors(path: Path, version: int) -> tuple[dict[str, "Tensor"], dict[str, Any]]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["fastuda"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        intact = header.pop("checksum") == _checksum(tensors, header)
    except (SafetensorError, ValueError, KeyError) as error:
        raise DamagedFile(f"{path} is damaged or was not written by fastuda ({error}).") from error
    if not intact:
        raise DamagedFile(f"{path} is damaged: its checksum does not match.")
    check_version(path, header.pop("format_version"), version)
    return tensors, header
