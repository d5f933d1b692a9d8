"""A run's settings: typed, frozen and validated before any work starts."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fastuda.errors import FastudaError, unknown
from fastuda.storage import check_version, user_path, utf8_path

CONFIG_VERSION = 1
CUSTOM_BACKBONE = "custom"  # a module that the user passes in Python


def _absolute(path: Path) -> Path:
    return utf8_path(Path(os.path.abspath(user_path(path))))


def _as_list(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value


def _rising(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] >= pair[1]:
        raise ValueError("the value for black must be below that for white")
    return pair


Location = Annotated[Path, AfterValidator(_absolute)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(ge=1)]
Switch = Literal["auto"] | bool
Precision = Literal["auto", "fp32", "bf16", "fp16"]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def with_defaults(self, **defaults: Any) -> Self:
        """Apply defaults that depend on other settings, where the user gave no value."""
        return self.model_copy(update={k: v for k, v in defaults.items() if k not in self.model_fields_set})


class OptimizerConfig(Section):
    name: Literal["auto", "sgd", "adamw"] = "auto"
    lr: Positive = 1e-2
    lr_scale: Positive = 1.0
    backbone_lr_scale: NonNegative = 0.1
    weight_decay: NonNegative = 5e-4
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.9


class AugmentConfig(Section):
    crop: Literal["random", "center"] = "random"
    flip: bool = True
    cutout: Annotated[int, Field(ge=0)] = 16
    frozen_views: Annotated[int, Field(ge=1, le=64)] = 3


class Config(Section):
    """Every setting is described in docs/training.md. `terms` holds each term's own options."""

    source: Location
    target: Location
    test: Location | None = None
    root: Location | None = None
    replace_prefix: Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = ()
    unlabelled_target: bool = False
    pixel_range: Annotated[tuple[float, float], BeforeValidator(_as_list), AfterValidator(_rising)] | None = None

    method: str = "ncl"
    backbone: str = "resnet50.tv_in1k"
    weights: Location | None = None
    pretrained: bool = True
    freeze_backbone: bool = False
    image_size: Annotated[int, Field(ge=8, le=2048)] = 224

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
    fuse_backbone: bool = False
    compile: Switch = "auto"
    cuda_graphs: Switch = "auto"
    sync_batchnorm: Switch = "auto"
    cache: bool = True

    checkpoint_every: Count = 1000
    log_every: Count = 10
    trackers: Annotated[tuple[Literal["tensorboard", "wandb", "mlflow"], ...], BeforeValidator(_as_list)] = ()

    optimizer: OptimizerConfig = OptimizerConfig()
    augment: AugmentConfig = AugmentConfig()
    terms: dict[str, dict[str, Any]] = Field(default_factory=dict)

    @property
    def term_names(self) -> list[str]:
        return split_method(self.method)

    def settings(self) -> dict[str, Any]:
        """The settings as users write them, with each term's options in a section of its own."""
        values = self.model_dump(mode="json", exclude_none=True)
        terms = values.pop("terms")
        return values | terms

    def to_toml(self) -> str:
        return tomli_w.dumps({"format_version": CONFIG_VERSION, **self.settings()})


BACKEND_SETTINGS = {
    *("device", "loader", "decoder", "losses", "knn", "precision"),
    *("fuse_backbone", "compile", "cuda_graphs", "sync_batchnorm"),
}
FROZEN_DEFAULTS = {"steps": 1500, "warmup": 0.2, "label_smoothing": 0.1, "rebalance": True}
ADAMW_DEFAULTS = {"lr": 1e-3, "backbone_lr_scale": 0.01, "weight_decay": 0.05}


def split_method(method: str) -> list[str]:
    return [name.strip().lower() for name in method.split("+")]


def validate[SectionT: Section](kind: type[SectionT], values: Mapping[str, Any], prefix: str = "") -> SectionT:
    """Build a section, or raise one short error that names the option."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda found: found["type"] == "missing")
        path = [str(part) for part in problem["loc"]]
        if not path:
            raise FastudaError(f"Bad options for {prefix.rstrip('.')}: {problem['ctx']['error']}.") from None
        field = kind.model_fields.get(path[0])
        nested = field.default if field and isinstance(field.default, Section) else None
        name = prefix + ".".join(path[: 2 if nested else 1])
        if problem["type"] == "missing":
            raise FastudaError(f"--{name} is required." if len(path) == 1 else f"{name} needs more values.") from None
        if problem["type"] == "extra_forbidden":
            scope, owner = (f"{path[0]}.", type(nested)) if nested else (prefix, kind)
            raise unknown("option", name, (scope + option for option in owner.model_fields)) from None
        raise FastudaError(f"Bad value {problem['input']!r} for {name}: {problem['msg']}.") from None


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted keys, so that layers merge with `|`. None means not given."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = value
    return flat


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
    return config.with_defaults(**FROZEN_DEFAULTS) if config.freeze_backbone else config


def read_toml(path: Path) -> dict[str, Any]:
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise FastudaError(f"{path} is not valid UTF-8 TOML: {error}.") from error
    check_version(path, settings.pop("format_version", CONFIG_VERSION), CONFIG_VERSION)
    return settings
