"""A new term in one file: python new_term.py SOURCE TARGET OUT"""

import sys

import torch
from torch import Tensor

import fastuda
from fastuda.methods import Outputs, Term, TermOptions


class Coral(Term, name="coral"):
    """The two domains' embeddings should have one covariance."""

    class Options(TermOptions):
        weight: float = 0.5

    def forward(self, outputs: Outputs) -> dict[str, Tensor]:
        source, target = (view.z - view.z.mean(0) for view in (outputs.source, outputs.weak))
        return {"distance": torch.mean(((source.T @ source - target.T @ target) / (len(source) - 1)) ** 2)}


if __name__ == "__main__":
    run = fastuda.train(sys.argv[1], sys.argv[2], out=sys.argv[3], method="coral+ncl", freeze_backbone=True)
    print(run.metrics["scores"])
