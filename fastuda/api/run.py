"""A finished run: its metrics, and its model put to use."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastuda.api.classify import classify, outputs
from fastuda.data.memory import Data
from fastuda.data.readers import read_index
from fastuda.evaluation.metrics import Tally
from fastuda.evaluation.predictions import Prediction, rank, write_predictions
from fastuda.evaluation.snapshot import MOST_CANDIDATES
from fastuda.evaluation.suggestions import most_worth_labelling, suggestions_file, write_suggestions
from fastuda.models.export import export_onnx
from fastuda.recipes.settings import Config, make_config
from fastuda.runs.files import AFTER
from fastuda.runs.folder import RunFolder
from fastuda.runs.model import Model
from fastuda.runtime.errors import FastudaError, machine_errors
from fastuda.runtime.storage import PathLike, user_path, utf8_path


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

    def predict(self, images: Data, top_k: int = 1, **options: Any) -> list[Prediction]:
        """The `top_k` likeliest classes of each image, in order. `images` is any data, on disk or in memory.

        With `abstain=True`, an image whose label is in doubt gets one prediction, with an empty label.
        """
        return list(self.stream(images, top_k, **options))

    def stream(
        self,
        images: Data,
        top_k: int = 1,
        *,
        abstain: bool = False,
        root: PathLike | None = None,
        replace_prefix: Sequence[str] = (),
        device: str = "auto",
        precision: str = "fp32",
    ) -> Iterator[Prediction]:
        """Like `predict`, in bounded memory. Unreadable images are named in an error after all others are given."""
        if top_k < 1:
            raise FastudaError(f"--top-k must be at least 1, not {top_k}.")
        with machine_errors():
            paths = read_index(images, root, replace_prefix, labels=False).paths
            for rows, p in classify(self.model, paths, device, precision):
                yield from rank([str(paths[row]) for row in rows], p, self.classes, top_k, abstain)

    def probabilities(self, images: Data, **options: Any) -> NDArray[np.float32]:
        """N x K: a row for each image, in the order of `predict`, and a column for each of `classes`."""
        return outputs(self.model, images, "p", **options)

    def embed(self, images: Data, **options: Any) -> NDArray[np.float32]:
        """N x D: the embedding that the classifier reads, for each image in the order of `predict`."""
        return outputs(self.model, images, "z", **options)

    def write_predictions(self, images: Data, out: PathLike, top_k: int = 1, **options: Any) -> int:
        """Write `path,label,confidence` rows to a CSV file, and return their number."""
        with machine_errors():
            return write_predictions(self.stream(images, top_k, **options), user_path(out))

    def evaluate(
        self,
        data: Data,
        *,
        root: PathLike | None = None,
        replace_prefix: Sequence[str] = (),
        device: str = "auto",
        precision: str = "fp32",
    ) -> dict[str, Any]:
        """Accuracy, overall and a class, the H-score, and the intra- and inter-class variance of the predictions."""
        with machine_errors():
            index = read_index(data, root, replace_prefix)
            truth = self.model.classes.require(index)
            tally = Tally(truth.names, len(self.classes))
            for rows, p in classify(self.model, index.paths, device, precision):
                tally.add(p, truth.labels[rows])
        return tally.metrics()

    def suggest(self, count: int, out: PathLike | None = None) -> list[str]:
        """The target images that are most worth labelling, best first. `out` is a CSV file to fill in."""
        if not 1 <= count <= MOST_CANDIDATES:
            raise FastudaError(f"--count must be from 1 to {MOST_CANDIDATES:,}, not {count}.")
        with machine_errors():
            if output := out and suggestions_file(user_path(out)):
                output.check()
            paths, points, chances = self._candidates()
            picks = [str(paths[row]) for row in most_worth_labelling(points, chances, count)]
            if output:
                write_suggestions(picks, output)
        return picks

    def _candidates(self) -> tuple[Sequence[str], Tensor, Tensor]:
        """A run of version 1 has stored none, so its target is read again."""
        if (after := self.files.snapshot(AFTER)) and after.candidates:
            return after.candidates, after.candidate_points, after.candidate_chances
        paths = read_index(self.config.target, self.config.root, self.config.replace_prefix, labels=False).paths
        paths = paths[:: 1 + len(paths) // MOST_CANDIDATES]
        return paths, torch.from_numpy(self.embed(paths)), torch.from_numpy(self.probabilities(paths)).amax(1)

    def export(self, out: PathLike | None = None) -> Path:
        """Write the model as ONNX, by default to `model.onnx` in the run's folder."""
        file = user_path(out) if out else self.folder / "model.onnx"
        with machine_errors():
            model = self.model
            export_onnx(model.network, model.preprocessing, (model.ranges or {}).get("target"), self.classes, file)
        return file


def load(run: PathLike, backbone: nn.Module | None = None) -> Run:
    """Open a finished run. One trained on your own module needs a module of the same shape as `backbone`.

    The run loads its weights into a copy, and leaves that module alone.
    """
    folder = utf8_path(user_path(run))
    RunFolder(folder).check_trained()
    return Run(folder, backbone)
