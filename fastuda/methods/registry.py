"""From a method's name and options to its terms."""

import importlib
import pkgutil
from collections.abc import Iterable

from fastuda import methods
from fastuda.config import Config, split_method, validate
from fastuda.errors import FastudaError, unknown
from fastuda.methods.term import TERMS, Term, TermOptions

SOURCE_ONLY = "source"


def known_terms() -> dict[str, type[Term]]:
    for module in pkgutil.iter_modules(methods.__path__):
        importlib.import_module(f"{methods.__name__}.{module.name}")
    return dict(sorted(TERMS.items()))


def check_method(method: str) -> list[str]:
    """The terms of a method, in order; none for `source`."""
    terms, names = known_terms(), split_method(method)
    for name in names:
        if name not in terms and name != SOURCE_ONLY:
            raise unknown("method", name, [SOURCE_ONLY, *terms])
        if names.count(name) > 1:
            raise FastudaError(f"The method names {name} twice. To strengthen it, use --set {name}.weight=...")
    if SOURCE_ONLY in names:
        if len(names) > 1:
            raise FastudaError("`source` means no adaptation, so it joins no term. Every method trains on the source.")
        return []
    for name in names:
        for part in set(terms[name].includes).intersection(names):
            raise FastudaError(f"{name} already includes {part}, which would count twice. Use one of them.")
    return names


def term_options(config: Config) -> dict[str, TermOptions]:
    """The full options of each of the method's terms. Sections for other terms are checked too."""
    names, terms = check_method(config.method), known_terms()
    for name in config.terms.keys() - terms.keys():
        raise unknown("section", name, [*terms, "optimizer", "augment"])
    options = {}
    for name in (*names, *config.terms):
        defaults = {"start": config.warmup, **(terms[name].frozen_defaults if config.freeze_backbone else {})}
        options[name] = validate(terms[name].Options, defaults | config.terms.get(name, {}), f"{name}.")
    return {name: options[name] for name in names}


def idle_options(keys: Iterable[str], method: str) -> list[str]:
    """The dotted keys that belong to terms outside `method`."""
    idle = known_terms().keys() - set(split_method(method))
    return [key for key in keys if "." in key and key.partition(".")[0] in idle]
