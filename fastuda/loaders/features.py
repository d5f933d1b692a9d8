"""A frozen backbone's features: extracted once for a few views of each image, then served in place of pixels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastuda.data.cache import Rows, cached_rows, fingerprint
from fastuda.data.index import Integers
from fastuda.data.store import ImageStore
from fastuda.loaders.loader import Inputs, Loader
from fastuda.loaders.plan import AugmentConfig, Plan, center_plan, join, random_view

CENTER = -1
# A domain, whether the view is strong, and its variant.
TableKey = tuple[int, bool, int]


@dataclass
class FeatureLoader(Loader):
    """`embed` gives the features of a plan's views, in fp32 if asked. `identity` names all that they depend on."""

    store: ImageStore
    augment: AugmentConfig
    embed: Callable[[Plan, bool], Tensor]
    identity: str
    width: int
    views_by_position: bool = False  # as runs of version 1 drew them

    def __post_init__(self) -> None:
        self.tables: dict[TableKey, Rows] = {}
        self.batch = 128 if self.device.type == "cuda" else 16

    def extract(self, domain: int, weak: bool = False, strong: bool = False, exact: bool = True) -> None:
        """Make the centre view of a domain available, in fp32 if `exact`, and its weak and strong views if asked."""
        kinds = [False] * weak + [True] * strong
        views = [(False, CENTER), *((kind, variant) for kind in kinds for variant in range(self.augment.frozen_views))]
        keys, drawn_with = self.store.domains[domain].keys, self.augment.model_dump(exclude={"frozen_views"})
        if self.views_by_position:
            keys, drawn_with = np.arange(len(keys), dtype=np.uint64), drawn_with | {"among": fingerprint(keys)}
        for number, view in enumerate(views, 1):
            center = view[1] == CENTER
            self.tables[domain, *view] = cached_rows(
                f"Extracting features, view {number} of {len(views)}",
                recipe=repr((self.identity, view, exact if center else drawn_with)),
                keys=self.store.domains[domain].keys if center else keys,
                shape=(self.width,),
                dtype=np.float32,
                fill=partial(self._fill, domain, *view, center and exact),
                batch_rows=self.batch,
            )

    def _fill(self, domain: int, strong: bool, variant: int, exact: bool, positions: Integers) -> NDArray[Any]:
        if variant == CENTER:
            plan = center_plan(positions + self.store.starts[domain], self.preprocessing.image_size)
        else:
            plan = join(*(self._draw(domain, position, strong, variant) for position in positions.tolist()))
        return self.embed(plan, exact).float().cpu().numpy()

    def _draw(self, domain: int, position: int, strong: bool, variant: int) -> Plan:
        """An image's views follow from its own bytes, so a change to another image leaves them as they are."""
        keys = self.store.domains[domain].keys
        stream, count, place = int(keys[position]), 1, 0
        if self.views_by_position:
            place = position % self.batch
            stream, count = position - place, min(self.batch, len(keys) - position + place)
        rows, size = np.full(count, self.store.starts[domain] + position), self.preprocessing.image_size
        return random_view(rows, size, self.augment, strong, (int(strong), variant, stream), slice(place, place + 1))

    def load(self, plan: Plan) -> Inputs:
        features = np.empty((len(plan.variants), self.width), np.float32)
        places = self.store.locate(plan.rows[plan.owners])
        for view, ((domain, row), variant) in enumerate(zip(places, plan.variants.tolist(), strict=True)):
            features[view] = self.tables[domain, view >= plan.weak, variant][row]
        return {"features": self.stage(features)}

    def render(self, inputs: Inputs, dtype: torch.dtype) -> Tensor:
        return inputs["features"]
