"""Groups of settings that are validated together."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fastuda.runtime.errors import FastudaError, unknown

Fraction = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(ge=1)]


def as_list(value: Any) -> Any:
    """On the command line, a list has commas between its items."""
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else value


def is_on(value: object) -> bool:
    """For a switch that has not been validated yet."""
    return str(value).lower() in ("true", "1", "yes", "on")


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def with_defaults(self, **defaults: Any) -> Self:
        """Apply defaults that depend on other settings, where the user gave no value."""
        return self.model_copy(update={k: v for k, v in defaults.items() if k not in self.model_fields_set})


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
