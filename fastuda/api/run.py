"""A finished run: its metrics, and its model put to use."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from fastuda.api.classify import classify
from fastuda.data.index import Index, make_index
from fastuda.data.readers import read_index
from fastuda.evaluation.metrics import Tally
from fastuda.evaluation.predictions import Prediction, rank, write_predictions
from fastuda.models.export import export_onnx
from fastuda.recipes.settings import Config, make_config
from fastuda.runs.folder import RunFolder
from fastuda.runs.model import Model
from fastuda.runtime.errors import FastudaError, machine_errors
from fastuda.runtime.storage import PathLike, user_path, utf8_path

Images = PathLike | Sequence[PathLike]


class Run:
    """A run folder. It can be moved, and needs neither a network nor the training data.

    The methods that read images take `root` and `replace_prefix` for lists, `device`, and `precision` (default fp32).
    """

    def __init__(self, folder: Path, backbone: nn.Module | None = None) -> None:
        self.folder, self.files = folder, RunFolder(folder)
        self._backbone = backbone

    @cached_property
    def config(self) -> Config:
        return make_config(self.files.settings())

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return self.files.metrics()

    @cached_property
    def model(self) -> Model:
        return self.files.model(self._backbone)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.model.classes.names

    def predict(self, images: Images, top_k: int = 1, **options: Any) -> list[Prediction]:
        """The `top_k` likeliest classes of each image, in order. `images` is a folder, a list file, or image paths."""
        return list(self.stream(images, top_k, **options))

    def stream(
        self,
        images: Images,
        top_k: int = 1,
        *,
        root: PathLike | None = None,
        replace_prefix: Sequence[str] = (),
        device: str = "auto",
        precision: str = "fp32",
    ) -> Iterator[Prediction]:
        """Like `predict`, in bounded memory. Unreadable images are named in an error after all others are given."""
        if top_k < 1:
            raise FastudaError(f"--top-k must be at least 1, not {top_k}.")
        with machine_errors():
            paths = _index(images, root, replace_prefix).paths
            for rows, p in classify(self.model, paths, device, precision):
                yield from rank([paths[row] for row in rows], p, self.classes, top_k)

    def write_predictions(self, images: Images, out: PathLike, top_k: int = 1, **options: Any) -> int:
        """Write `path,label,confidence` rows to a CSV file, and return their number."""
        with machine_errors():
            return write_predictions(self.stream(images, top_k, **options), user_path(out))

    def evaluate(
        self,
        data: PathLike,
        *,
        root: PathLike | None = None,
        replace_prefix: Sequence[str] = (),
        device: str = "auto",
        precision: str = "fp32",
    ) -> dict[str, Any]:
        """Accuracy, overall and a class, and the intra- and inter-class variance of the predictions."""
        with machine_errors():
            index = read_index(data, root, replace_prefix)
            truth = self.model.classes.require(index)
            tally = Tally(truth.names, len(self.classes))
            for rows, p in classify(self.model, index.paths, device, precision):
                tally.add(p, truth.labels[rows])
        return tally.metrics()

    def export(self, out: PathLike | None = None) -> Path:
        """Write the model as ONNX, by default to `model.onnx` in the run's folder."""
        file = user_path(out) if out else self.folder / "model.onnx"
        with machine_errors():
            model = self.model
            export_onnx(model.network, model.preprocessing, (model.ranges or {}).get("target"), self.classes, file)
        return file


def _index(images: Images, root: PathLike | None, replace_prefix: Sequence[str]) -> Index:
    if isinstance(images, str | os.PathLike):
        return read_index(images, root, replace_prefix, labels=False)
    paths = [os.path.expanduser(path) for path in images]
    return make_index("the given paths", paths, [""] * len(paths))


def load(run: PathLike, backbone: nn.Module | None = None) -> Run:
    """Open a finished run. One trained on your own module needs a module of the same shape as `backbone`.

    The run loads its weights into a copy, and leaves that module alone.
    """
    folder = utf8_path(user_path(run))
    RunFolder(folder).check_trained()
    return Run(folder, backbone)
