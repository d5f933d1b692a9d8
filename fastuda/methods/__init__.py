"""Methods, each a list of stages, and the terms in `terms/`. Each is one file, and needs no registering."""

from fastuda.loaders.streams import Stream
from fastuda.methods.method import Method, MethodOptions
from fastuda.methods.stage import Stage, Update
from fastuda.methods.streams import SOURCE, STRONG, WEAK, Outputs, Views
from fastuda.methods.survey import Embeddings, Survey
from fastuda.methods.term import Context, Term, TermOptions

__all__ = [
    "SOURCE",
    "STRONG",
    "WEAK",
    "Context",
    "Embeddings",
    "Method",
    "MethodOptions",
    "Outputs",
    "Stage",
    "Stream",
    "Survey",
    "Term",
    "TermOptions",
    "Update",
    "Views",
]
