"""From a method's name and options to its terms."""

import importlib
import pkgutil
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from fastuda import methods
from fastuda.methods.method import Method
from fastuda.methods.term import TERMS, Term, TermOptions
from fastuda.models.network import Head
from fastuda.runtime.errors import FastudaError, unknown
from fastuda.runtime.sections import validate

SOURCE_ONLY = "source"
AUTO = "auto"


def known_terms() -> dict[str, type[Term]]:
    """Each term and each method in stages, by name."""
    for module in pkgutil.walk_packages(methods.__path__, f"{methods.__name__}."):
        importlib.import_module(module.name)
    return dict(sorted(TERMS.items()))


def not_loaded(kind: str, name: str, known: Iterable[str]) -> FastudaError:
    return FastudaError(f"{unknown(kind, name, known)} If it is your own, give its file as --plugin.")


def split_method(method: str) -> list[str]:
    return [name.strip().lower() for name in method.split("+")]


def staged_method(method: str) -> type[Method] | None:
    kind = known_terms().get(split_method(method)[0])
    return kind if kind and issubclass(kind, Method) else None


def head_kind(method: str) -> type[nn.Module]:
    kind = staged_method(method)
    return kind.head_kind if kind else Head


def method_defaults(method: str) -> dict[str, Any]:
    """The run's settings whose defaults differ for `method`. One in stages draws its batches as published."""
    kind = staged_method(method)
    return {"rebalance": False, **kind.run_defaults} if kind else {}


def check_method(method: str) -> list[str]:
    """The terms of a method, in order; none for `source`."""
    terms, names = known_terms(), split_method(method)
    for name in names:
        if name not in terms and name != SOURCE_ONLY:
            raise not_loaded("method", name, [SOURCE_ONLY, *terms])
        if names.count(name) > 1:
            raise FastudaError(f"The method names {name} twice. To strengthen it, use --set {name}.weight=...")
    if SOURCE_ONLY in names:
        if len(names) > 1:
            raise FastudaError("`source` means no adaptation, so it joins no term. Every method trains on the source.")
        return []
    for name in names:
        if issubclass(terms[name], Method) and len(names) > 1:
            raise FastudaError(f"{name} has stages of its own, so it joins no other term. Use --method {name}.")
        for part in set(terms[name].includes).intersection(names):
            raise FastudaError(f"{name} already includes {part}, which would count twice. Use one of them.")
    return names


def term_options(
    method: str, given: Mapping[str, dict[str, Any]], warmup: float, frozen: bool
) -> dict[str, TermOptions]:
    """The full options of each of the method's terms. Sections for other terms are checked too."""
    names, terms = check_method(method), known_terms()
    for name in given.keys() - terms.keys():
        raise not_loaded("section", name, [*terms, "optimizer", "augment"])
    options = {}
    for name in (*names, *given):
        defaults = {"start": warmup, **(terms[name].frozen_defaults if frozen else {})}
        options[name] = validate(terms[name].Options, defaults | given.get(name, {}), f"{name}.")
    return {name: options[name] for name in names}


def idle_options(keys: Iterable[str], method: str) -> list[str]:
    """The dotted keys that belong to terms outside `method`."""
    idle = known_terms().keys() - set(split_method(method))
    return [key for key in keys if "." in key and key.partition(".")[0] in idle]
