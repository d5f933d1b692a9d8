"""The inference pass over a run's own images, shared between its processes."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fastuda.data.index import Integers
from fastuda.evaluation.inference import apply_head, batch_size, infer
from fastuda.loaders.loader import Loader
from fastuda.methods.survey import Embeddings
from fastuda.training.step import Step


@dataclass(frozen=True)
class Embedder:
    step: Step
    loader: Loader
    # Features that `remember` has kept, by the step, the precision and the rows that they are for.
    known: dict[tuple[int, torch.dtype, bytes], Tensor] = field(default_factory=dict)

    def __call__(self, rows: Integers, dtype: torch.dtype = torch.float32) -> Embeddings:
        return Embeddings(*self.collect(rows, dtype, z=len(rows), p=len(rows)))

    def remember(self, rows: Integers, dtype: torch.dtype) -> Tensor:
        """The features of `rows`, kept until the next step. Only steps may change the backbone meanwhile."""
        (features,) = self.collect(rows, dtype, features=len(rows))
        now = int(self.step.count)
        for stale in [key for key in self.known if key[0] != now]:
            del self.known[stale]
        self.known[now, dtype, rows.tobytes()] = features.cpu()
        return features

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
        if (known := self.known.get((int(self.step.count), dtype, rows.tobytes()))) is not None:
            network.eval()
            batches = (known[start : start + size].to(team.device) for start in starts)
        else:
            inferred = infer("Embedding", network, self.loader, [rows[start : start + size] for start in starts], dtype)
            batches = (each.features for each in inferred)
        for start, features in zip(starts, batches, strict=True):
            found = {"features": features}
            if counts.keys() != {"features"}:
                view = apply_head(network, features)
                found |= {"z": normalize(view.z, dim=1), "p": view.p}
            for name, table in kept.items():
                table[start : start + size] = found[name][: max(len(table) - start, 0)]
        return team.sum(list(kept.values()))
