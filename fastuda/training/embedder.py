"""The inference pass over a run's own images, shared between its processes."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fastuda.data.index import Integers
from fastuda.evaluation.inference import batch_size, infer
from fastuda.loaders.loader import Loader
from fastuda.methods.survey import Embeddings
from fastuda.training.step import Step


@dataclass(frozen=True)
class Embedder:
    step: Step
    loader: Loader

    def __call__(self, rows: Integers, dtype: torch.dtype = torch.float32) -> Embeddings:
        return Embeddings(*self.collect(rows, dtype, z=len(rows), p=len(rows)))

    def collect(self, rows: Integers, dtype: torch.dtype, **counts: int) -> list[Tensor]:
        """The `features`, the unit `z` or the `p` of the centre views of `rows`, each for as many rows as is asked.

        The network is in eval mode. Each row is computed once, and every process gets them all.
        """
        team, network, size = self.step.team, self.step.network, batch_size(self.loader)
        team.copy_from_first(self.step.guard.statistics)  # they differ unless BatchNorm is synchronised
        widths = {"features": network.head.width, "z": network.head.embedding, "p": network.head.classes}
        kept = {
            name: torch.zeros(min(count, len(rows)), widths[name], device=team.device) for name, count in counts.items()
        }
        starts = range(0, len(rows), size)[team.rank :: team.size]
        batches = [rows[start : start + size] for start in starts]
        inferred = infer("Embedding", network, self.loader, batches, dtype, head=counts.keys() != {"features"})
        for start, (_, features, view) in zip(starts, inferred, strict=True):
            found = {"features": features} | ({"z": normalize(view.z, dim=1), "p": view.p} if view else {})
            for name, table in kept.items():
                table[start : start + size] = found[name][: max(len(table) - start, 0)]
        return team.sum(list(kept.values()))
