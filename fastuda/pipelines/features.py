"""A frozen backbone's features: extracted once for a few views of each image, then served in place of pixels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastuda.config import AugmentConfig
from fastuda.data.cache import cached_array
from fastuda.data.store import ImageStore
from fastuda.pipelines.loader import Inputs, Loader
from fastuda.pipelines.plan import Plan, center_plan, join, random_view

CENTER = -1
# A domain, whether the view is strong, and its variant.
TableKey = tuple[int, bool, int]


@dataclass
class FeatureLoader(Loader):
    """`embed` maps a plan to the features of its last views, and `identity` names all that they depend on."""

    store: ImageStore
    augment: AugmentConfig
    embed: Callable[[Plan], Tensor]
    identity: str
    width: int

    def __post_init__(self) -> None:
        self.tables: dict[TableKey, NDArray[Any]] = {}

    def extract(self, domain: int, weak: bool = False, strong: bool = False) -> None:
        """Make the centre view of a domain available, and its weak and strong views if asked."""
        kinds = [False] * weak + [True] * strong
        views = [(False, CENTER), *((kind, variant) for kind in kinds for variant in range(self.augment.frozen_views))]
        data = self.store.domains[domain]
        drawn_with = self.augment.model_dump(exclude={"frozen_views"})
        for number, view in enumerate(views, 1):
            self.tables[domain, *view] = cached_array(
                f"Extracting features, view {number} of {len(views)}",
                owner=data.origin,
                recipe=repr((self.identity, view, None if view[1] == CENTER else drawn_with)),
                content=data.content,
                shape=(len(data.paths), self.width),
                dtype=np.float32,
                fill=partial(self._fill, domain, *view),
                batch_rows=128 if self.device.type == "cuda" else 16,
            )

    def _fill(self, domain: int, strong: bool, variant: int, start: int, stop: int) -> NDArray[Any]:
        rows, size = np.arange(start, stop) + self.store.starts[domain], self.preprocessing.image_size
        if variant == CENTER:
            plan = center_plan(rows, size)
        else:
            plan = random_view(rows, size, self.augment, strong, (int(strong), variant, start))
            plan = join(center_plan(rows, size), plan) if strong else plan
        return self.embed(plan).float().cpu().numpy()

    def load(self, plan: Plan) -> Inputs:
        features = np.empty((len(plan.variants), self.width), np.float32)
        places = self.store.locate(plan.per_view(plan.rows))
        for view, ((domain, row), variant) in enumerate(zip(places, plan.variants.tolist(), strict=True)):
            features[view] = self.tables[domain, view >= len(plan.rows), variant][row]
        return {"features": self.stage(features)}

    def render(self, inputs: Inputs, dtype: torch.dtype) -> Tensor:
        return inputs["features"]
