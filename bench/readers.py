"""How long each kind of input takes to index, hash and decode into a cold cache. See docs/speed.md."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import checkout  # noqa: F401
import datasets
import pandas
import torch
import typer
import webdataset
from generated import Domain, write_domain
from tables import Save, show
from torchvision.datasets import ImageFolder

from fastuda.data.files import read_files
from fastuda.data.readers import read_index
from fastuda.loaders.choose import open_store


def frame(folder: Path, image: Callable[[Path], object]) -> pandas.DataFrame:
    files = sorted(folder.glob("*/*"))
    return pandas.DataFrame({"image": list(map(image, files)), "label": [file.parent.name for file in files]})


def shards(folder: Path, out: Path) -> Path:
    out.mkdir()
    with webdataset.ShardWriter(str(out / "%03d.tar"), maxcount=1000, verbose=0) as writer:
        for key, image, label in frame(folder, Path.read_bytes).itertuples():
            writer.write({"__key__": str(key), "jpg": image, "json": {"label": label}})
    return out


def parquet(folder: Path, out: Path) -> Path:
    frame(folder, Path.read_bytes).to_parquet(file := out.with_suffix(".parquet"), row_group_size=100)
    return file


FORMS: dict[str, Callable[[Path, Path], object]] = {
    "Folders": lambda folder, out: folder,
    "A DataFrame of paths": lambda folder, out: frame(folder, str),
    "torchvision's ImageFolder": lambda folder, out: ImageFolder(folder),
    "A Hugging Face data set": lambda folder, out: datasets.Dataset.from_pandas(frame(folder, Path.read_bytes)),
    "WebDataset shards": shards,
    "Parquet": parquet,
}


def seconds(form: str, folder: Path) -> float:
    with TemporaryDirectory() as scratch:
        data, os.environ["FASTUDA_CACHE"] = FORMS[form](folder, Path(scratch, "data")), f"{scratch}/cache"
        started = time.perf_counter()
        open_store([(read_files(read_index(data)), None)], 56, "pillow", torch.device("cpu"), True)
        return time.perf_counter() - started


def main(images: int = 10_000, save: Save = False) -> None:
    with TemporaryDirectory() as scratch:
        sizes = (images // 20, images)
        folders = [write_domain(Path(scratch, str(size)), Domain(size, "jpg", (96, 96)), 10, 0, size) for size in sizes]
        rows = [[form, *(seconds(form, folder) for folder in folders)] for form in FORMS]
    show("readers", ["Seconds", *(f"{size:,} images" for size in sizes)], rows, save)


if __name__ == "__main__":
    typer.run(main)
