"""A method is a sum of terms over one forward pass. Each term is one file here, and needs no registering."""

from fastuda.methods.term import Context, Embeddings, Outputs, Survey, Term, TermOptions
from fastuda.pipelines.plan import Views

__all__ = ["Context", "Embeddings", "Outputs", "Survey", "Term", "TermOptions", "Views"]
