"""Passes over a run's own images, for its refreshes and its final figures."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from fastuda.api.data import Images
from fastuda.api.start import Heritage
from fastuda.data.index import Integers
from fastuda.data.task import LABELLED, SOURCE, TARGET
from fastuda.loaders.features import FeatureLoader
from fastuda.loaders.streams import Dataset
from fastuda.memory.graph import in_portions
from fastuda.memory.search import Search
from fastuda.methods.fitting.examples import Examples, even_sample
from fastuda.methods.fitting.neighbours import MOST_SOURCE_IMAGES, Problem, bank_limit, source_limit
from fastuda.methods.survey import Survey
from fastuda.models.fitted_heads import NeighbourHead
from fastuda.runs.journal import require_finite
from fastuda.training.embedder import Embedder

# Where each source image costs a pass through the backbone, a fit takes this many a class, or this many in all.
PASSED_A_CLASS, PASSED_AT_LEAST = 64, 2048


@dataclass(frozen=True)
class Surveyor:
    images: Images
    embed: Embedder
    heritage: Heritage
    search: Search

    def survey(self) -> Survey:
        team, source, target = self.embed.step.team, self.images.datasets[SOURCE], self.images.datasets[TARGET].rows
        return Survey(
            cache(lambda: self.embed.collect(source.rows, team.dtype, z=len(source.rows))[0]),
            cache(lambda: self.embed(target, team.dtype)),
            torch.as_tensor(source.labels).to(team.device),
            lambda positions: self.problem(self._features(target[positions])),
            team.on_first,
        )

    def problem(self, target: Tensor) -> Problem:
        classes, given = self.embed.step.network.head.classes, self.images.datasets[LABELLED]
        search, labelled = in_portions(self.search, self.embed.step.team.device), slice(bank_limit(classes))
        source = self.source() or self.heritage.source
        return Problem(classes, target, search, source, self._examples(given, labelled), self.heritage.classifier)

    def source(self, most: int = MOST_SOURCE_IMAGES) -> Examples | None:
        classes, source = self.embed.step.network.head.classes, self.images.datasets[SOURCE]
        if source.labels is None or not len(source.rows):
            return None
        most = min(most, source_limit(classes))
        if not isinstance(self.embed.loader, FeatureLoader):
            most = min(most, max(PASSED_A_CLASS * classes, PASSED_AT_LEAST))
        return self._examples(source, even_sample(source.labels, most, source.origins))

    def _examples(self, data: Dataset, positions: Integers | slice) -> Examples | None:
        if data.labels is None or not len(data.rows):
            return None
        origins = None if data.origins is None else torch.from_numpy(data.origins[positions])
        return Examples.of(self._features(data.rows[positions]), torch.from_numpy(data.labels[positions]), origins)

    def _features(self, rows: Integers) -> Tensor:
        embed, dtype = self.embed, self.embed.step.team.dtype
        # The last fit of `auto` and the final figures need the same features. Other refreshes may change the backbone.
        reusable = isinstance(embed.step.network.head, NeighbourHead) and not isinstance(embed.loader, FeatureLoader)
        features = embed.remember(rows, dtype) if reusable else embed.collect(rows, dtype, features=len(rows))[0]
        require_finite({"The backbone's output": features})
        return features.cpu()
