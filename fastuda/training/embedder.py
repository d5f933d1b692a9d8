"""The inference pass over a run's own images, shared between its processes."""

from dataclasses import dataclass

import torch
from torch.nn.functional import normalize

from fastuda.data.index import Integers
from fastuda.evaluation.inference import batch_size, infer
from fastuda.loaders.loader import Loader
from fastuda.methods.survey import Embeddings
from fastuda.models.network import EMBEDDING
from fastuda.training.step import Step


@dataclass(frozen=True)
class Embedder:
    step: Step
    loader: Loader

    def __call__(self, rows: Integers, dtype: torch.dtype = torch.float32, keep_p: bool = True) -> Embeddings:
        """The centre views of `rows` in eval mode. Each row is computed once, and every process gets them all."""
        team, network, size = self.step.team, self.step.network, batch_size(self.loader)
        team.copy_from_first(self.step.guard.statistics)  # they differ unless BatchNorm is synchronised
        starts = range(0, len(rows), size)[team.rank :: team.size]
        z = torch.zeros(len(rows), EMBEDDING, device=team.device)
        p = torch.zeros(len(rows), network.head.classes if keep_p else 0, device=team.device)
        batches = [rows[start : start + size] for start in starts]
        for start, each in zip(starts, infer("Embedding", network, self.loader, batches, dtype), strict=True):
            z[start : start + size] = normalize(each.view.z, dim=1)
            p[start : start + size] = each.view.p[:, : p.shape[1]]
        return Embeddings(*team.sum([z, p]))
