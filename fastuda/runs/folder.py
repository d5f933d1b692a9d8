"""A run folder. Nothing else reads or writes its files, and it is never overwritten or shared."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout
from torch import Tensor, nn

from fastuda.evaluation.snapshot import Snapshot
from fastuda.methods.fitting.examples import Examples
from fastuda.runs import files
from fastuda.runs.identity import SCORED_COUNTS, SCORED_LABELS, Asked, Stored
from fastuda.runs.model import Model
from fastuda.runtime.errors import FastudaError
from fastuda.runtime.storage import read_json, read_tensors, write_json, write_tensors, write_text


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config_file(self) -> Path:
        return self.path / files.CONFIG

    @property
    def holds_run(self) -> bool:
        """A config.toml alone may be the user's own recipe."""
        return (self.path / files.STATE).is_file() and b'"resumed_from"' in (self.path / files.STATE).read_bytes()

    @property
    def finished(self) -> bool:
        return (self.path / files.METRICS).exists()

    def check_free(self, resume: bool) -> None:
        out = self.path
        if out.exists() and not out.is_dir():
            raise FastudaError(f"--out {out} is a file. Give a new folder.")
        if self.holds_run:
            if not resume:
                raise FastudaError(f"{out} already holds a run. Give another --out, or add --resume to continue it.")
        elif out.exists() and any(not entry.name.startswith(".") for entry in out.iterdir()):
            raise FastudaError(f"{out} is not empty and holds no run. Give a new folder as --out.")

    def check_trained(self) -> None:
        if not (self.path / files.MODEL).is_file():
            begun = self.config_file.is_file()
            advice = "It is unfinished: train it with --resume." if begun else "Give the --out of `fastuda train`."
            raise FastudaError(f"{self.path} holds no trained model. {advice}")

    @contextmanager
    def owned(self, resume: bool) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / files.LOCK).acquire(timeout=0)
        except Timeout:
            raise FastudaError(f"Another job is training in {self.path}. Wait for it, or give another --out.") from None
        with lock:
            self.check_free(resume)
            yield

    def stored(self, complete: Callable[[dict[str, Any]], dict[str, Any]]) -> Stored:
        """`complete` gives the settings dotted keys, and adds those that the run's release did not have."""
        if not (self.holds_run and self.config_file.exists()):
            return Stored()
        state, finished = read_json(self.path / files.STATE, files.STATE_VERSION), self.finished
        inputs = state["data"]
        if finished and SCORED_LABELS not in inputs and (after := self.snapshot(files.AFTER)):
            # Version 1 kept no hash of these labels, but its confusion matrix has their numbers.
            truth, _, counts = after.confusion.T
            inputs[SCORED_COUNTS] = str([int(count) for count in truth.bincount(counts) if count])
        begun_in, automatic = state.get("begun_in", state["format_version"]), state.get("automatic", [])
        return Stored(complete(self.settings()), inputs, automatic, state["resumed_from"], begun_in, finished)

    def write_state(self, asked: Asked, stored: Stored) -> None:
        """This marks the folder as a run, so it is written first."""
        state = {"resumed_from": stored.resumed_from, "automatic": sorted(asked.automatic), "begun_in": stored.begun_in}
        write_json(self.path / files.STATE, {"format_version": files.STATE_VERSION, "data": asked.inputs, **state})

    def settings(self) -> dict[str, Any]:
        return files.read_toml(self.config_file)

    def write_settings(self, settings: Mapping[str, Any]) -> None:
        write_text(self.config_file, tomli_w.dumps({"format_version": files.CONFIG_VERSION, **settings}))

    def metrics(self) -> dict[str, Any]:
        """Version 1 had no estimates."""
        metrics = read_json(self.path / files.METRICS, files.METRICS_VERSION)
        return metrics | {name: metrics.get(name) for name in ("estimated_accuracy", "class_shares", "verdict")}

    def write_metrics(self, metrics: Mapping[str, Any]) -> None:
        """This marks the run as finished, so it is written last."""
        write_json(self.path / files.METRICS, {"format_version": files.METRICS_VERSION, **metrics})

    def model(self, backbone: nn.Module | None) -> Model:
        return Model.load(self.path / files.MODEL, backbone)

    def write_model(self, model: Model) -> None:
        model.save(self.path / files.MODEL)

    def source_sample(self) -> Examples | None:
        """The backbone's features of some source images, with which a later run adapts without the images."""
        if not (self.path / files.SOURCE).exists():
            return None
        tensors, _ = read_tensors(self.path / files.SOURCE, files.SOURCE_VERSION)
        return Examples(tensors["features"].float(), tensors["labels"], tensors["weights"])

    def write_source_sample(self, sample: Examples) -> None:
        tensors = sample._replace(features=sample.features.bfloat16())._asdict()
        write_tensors(self.path / files.SOURCE, tensors, files.SOURCE_VERSION, {})

    def log(self) -> list[dict[str, Any]]:
        return list(map(json.loads, (self.path / files.LOG).read_text().splitlines()))

    def snapshot(self, name: str) -> Snapshot | None:
        if not (self.path / name).exists():
            return None
        tensors, header = read_tensors(self.path / name, files.SNAPSHOT_VERSION)
        fields: dict[str, Any] = tensors | header
        return Snapshot(**fields)

    def write_snapshot(self, name: str, snapshot: Snapshot) -> None:
        tensors = {key: value for key, value in vars(snapshot).items() if isinstance(value, Tensor)}
        header = {key: value for key, value in vars(snapshot).items() if key not in tensors}
        write_tensors(self.path / name, tensors, files.SNAPSHOT_VERSION, header)
