"""Applies plans straight to image files, for a single pass that needs no cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from fastuda.data.images import Decoder
from fastuda.data.ranges import Range
from fastuda.loaders.loader import Inputs, Loader
from fastuda.loaders.plan import Plan, center_plan
from fastuda.loaders.torch_loader import apply_plan
from fastuda.models.preprocessing import stored_size
from fastuda.runtime.errors import UnreadableImages


@dataclass
class FileLoader(Loader):
    """Gives the centre views of the files that can be read, and their `rows`. The others go into `unreadable`."""

    paths: Sequence[str]
    decoder: Decoder
    scale: Callable[[], Range | None]
    unreadable: dict[str, str] = field(default_factory=dict)

    def load(self, plan: Plan) -> Inputs:
        size, images = self.preprocessing.image_size, None
        while images is None:
            rows = np.array([row for row in plan.rows.tolist() if self.paths[row] not in self.unreadable], np.int64)
            try:
                paths = [self.paths[row] for row in rows]
                images = list(self.decoder(paths, stored_size(size), self.scale)) if paths else []
            except UnreadableImages as error:
                self.unreadable.update(error.reasons)
        return {"views": self.stage(apply_plan(images, center_plan(rows, size), size)), "rows": torch.from_numpy(rows)}

    @property
    def threads(self) -> int:
        return 2 if len(self.paths) > 1 else 0
