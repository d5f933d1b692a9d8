"""A run's settings: typed, frozen and validated before any work starts."""

import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator, ValidationInfo

from fastuda.data.classes import Classes
from fastuda.data.memory import Data, InMemory, in_memory, several
from fastuda.data.readers import read_index
from fastuda.data.readers.names import read_names
from fastuda.data.task import Places, Task, read_task
from fastuda.loaders.plan import AugmentConfig
from fastuda.methods.registry import AUTO, SOURCE_ONLY, method_defaults, split_method, term_options
from fastuda.methods.term import TermOptions
from fastuda.models.backbone import CUSTOM_BACKBONE, SMALL
from fastuda.models.preprocessing import Size
from fastuda.runtime.errors import FastudaError, unknown
from fastuda.runtime.sections import Count, Fraction, Section, as_list, flatten, validate
from fastuda.runtime.storage import user_path, utf8_path
from fastuda.training.optimizer import OptimizerConfig


def _absolute(path: Path) -> Path:
    return utf8_path(Path(os.path.abspath(user_path(path))))


def _path_or_memory(data: Data, info: ValidationInfo) -> Path | InMemory:
    return in_memory(data, info.field_name or "data") or _absolute(data)


def _sources(data: Data, info: ValidationInfo) -> Path | InMemory | tuple[Path | InMemory, ...]:
    found = tuple(_path_or_memory(each, info) for each in (data if several(data) else [data]))
    if len(paths := [each for each in found if isinstance(each, Path)]) > len(set(paths)):
        raise FastudaError("The same source is given twice.")
    return found if len(found) > 1 else found[0]


def _written(data: object) -> str | list[str]:
    return list(map(str, data)) if isinstance(data, tuple) else str(data)


def _image_size(value: Any) -> Size:
    found = re.split(r"\s*[xX\u00d7,]\s*", value.strip()) if isinstance(value, str) else np.ravel(value).tolist()
    if len(found) not in (1, 2) or not all(str(side).isdecimal() and 8 <= int(side) <= 2048 for side in found):
        raise ValueError("give a side, or HEIGHTxWIDTH, from 8 to 2048 pixels")
    height, width = int(found[0]), int(found[-1])
    return height if height == width else (height, width)


def _rising(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] >= pair[1]:
        raise ValueError("the value for black must be below that for white")
    return pair


Location = Annotated[Path, AfterValidator(_absolute)]
DataLocation = Annotated[Path | InMemory, PlainValidator(_path_or_memory), PlainSerializer(str)]
Sources = Annotated[Path | InMemory | tuple[Path | InMemory, ...], PlainValidator(_sources), PlainSerializer(_written)]
Names = Annotated[tuple[str, ...], BeforeValidator(read_names), Field(min_length=1)]
Switch = Literal["auto"] | bool
Precision = Literal["auto", "fp32", "bf16", "fp16"]


class Config(Section):
    """Every setting is described in docs/training.md. `terms` holds each term's own options."""

    source: Sources | None = None
    target: DataLocation
    test: DataLocation | None = None
    target_labels: DataLocation | None = None
    target_classes: Names | None = None
    root: Location | None = None
    replace_prefix: Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = ()
    unlabelled_target: bool = False
    pixel_range: Annotated[tuple[float, float], BeforeValidator(as_list), AfterValidator(_rising)] | None = None

    method: str = AUTO
    backbone: str = "resnet50.tv_in1k"
    weights: Location | None = None
    init: Location | None = None
    classes: Names | None = None
    pretrained: bool = True
    freeze_backbone: bool = False
    image_size: Annotated[Size, BeforeValidator(_image_size)] = 224

    steps: Annotated[int, Field(ge=1, le=10**9)] = 10_000
    batch_size: Annotated[int, Field(ge=2, le=16_384)] = 32
    warmup: Fraction = 0.3
    label_smoothing: Fraction = 0.0
    rebalance: bool = False
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.05
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    loader: Literal["auto", "dali", "torch", "triton"] = "auto"
    decoder: Literal["auto", "dali", "pillow"] = "auto"
    losses: Literal["auto", "triton", "torch"] = "auto"
    knn: Literal["auto", "faiss", "torch"] = "auto"
    precision: Precision = "auto"
    fuse_backbone: Switch = "auto"
    compile: Switch = "auto"
    cuda_graphs: Switch = "auto"
    sync_batchnorm: Switch = "auto"
    cache: bool = True

    checkpoint_every: Count = 1000
    log_every: Count = 10
    eval_every: Count | None = None
    trackers: Annotated[tuple[Literal["tensorboard", "wandb", "mlflow"], ...], BeforeValidator(as_list)] = ()

    optimizer: OptimizerConfig = OptimizerConfig()
    augment: AugmentConfig = AugmentConfig()
    terms: dict[str, dict[str, Any]] = Field(default_factory=dict)

    @property
    def term_names(self) -> list[str]:
        return split_method(self.method)

    @property
    def sources(self) -> tuple[Path | InMemory, ...]:
        return self.source if isinstance(self.source, tuple) else (self.source,) if self.source else ()

    @property
    def starts_trained(self) -> bool:
        """Whether the backbone is known to have trained weights. Nothing is known of the user's own module."""
        given = self.weights or self.init or self.classes
        return bool(given) or (self.pretrained and self.backbone not in (CUSTOM_BACKBONE, SMALL))

    @property
    def takes_no_steps(self) -> bool:
        return self.freeze_backbone and self.term_names in ([AUTO], [SOURCE_ONLY])

    def settings(self) -> dict[str, Any]:
        """The settings as users write them, with each term's options in a section of its own."""
        values = self.model_dump(mode="json", exclude_none=True)
        terms = values.pop("terms")
        return values | terms

    def term_options(self) -> dict[str, TermOptions]:
        return term_options(self.method, self.terms, self.warmup, self.freeze_backbone)

    def read_task(self, known: Classes | None = None) -> Task:
        places = Places(self.sources, self.target, self.test, self.target_labels)
        read = partial(read_index, root=self.root, replace_prefix=self.replace_prefix)
        return read_task(places, read, self.unlabelled_target, known, self.target_classes)


BACKEND_SETTINGS = {
    *("device", "loader", "decoder", "losses", "knn", "precision"),
    *("fuse_backbone", "compile", "cuda_graphs", "sync_batchnorm"),
}
FROZEN_DEFAULTS = {"steps": 1500, "warmup": 0.2, "label_smoothing": 0.1, "rebalance": True}
FROZEN_BACKBONE = "vit_small_patch14_dinov2.lvd142m"


def completed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting under its dotted key, with defaults for those that are missing."""
    return flatten(make_config(settings).settings())


def make_config(settings: Mapping[str, Any]) -> Config:
    """Validate nested or dotted settings. A section that is not one of Config's belongs to a term."""
    values: dict[str, Any] = {}
    sections: dict[str, dict[str, Any]] = {}
    for key, value in flatten(settings).items():
        section, dot, option = key.partition(".")
        if dot:
            sections.setdefault(section, {})[option] = value
        else:
            values[key] = value
    if "terms" in values | sections:  # each term's options are in a section of its own name
        raise unknown("section", "terms", ["optimizer", "augment"])
    for name in sections.keys() & values.keys():
        raise FastudaError(f"{name} is given both as one value and as a section.")
    own = {name: sections.pop(name) for name in list(sections) if name in Config.model_fields}
    config = validate(Config, {"terms": sections} | own | values)
    if not (config.source or config.init or config.classes):
        raise FastudaError("--source is required, unless --init or --classes gives a trained model.")
    return config.with_defaults(**_defaults(config))


def _defaults(config: Config) -> dict[str, Any]:
    """Those that depend on other settings."""
    defaults: dict[str, Any] = dict(FROZEN_DEFAULTS) if config.freeze_backbone else {}
    if config.freeze_backbone and config.pretrained and not config.weights:
        defaults["backbone"] = FROZEN_BACKBONE
    if config.takes_no_steps:
        defaults["holdout"] = 0.0
    if config.term_names == [AUTO] and config.starts_trained:
        defaults["warmup"] = 0.0
    return defaults | method_defaults(config.method)
