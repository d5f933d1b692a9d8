"""Applies a plan with Triton kernels, inside the step."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastuda.data.store import ImageStore
from fastuda.kernels.augment import render_views
from fastuda.loaders.loader import RESIDENT_SHARE, Inputs, Loader
from fastuda.loaders.plan import Plan
from fastuda.models.preprocessing import sides

UPLOAD_ROWS = 512


@dataclass
class TritonLoader(Loader):
    """Keeps the cache in GPU memory where it fits. Otherwise each batch's images come through pinned memory."""

    store: ImageStore

    def __post_init__(self) -> None:
        super().__post_init__()
        self.resident = self._upload() if self.store.cached and self._fits() else None

    def _fits(self) -> bool:
        size = len(self.store) * math.prod(self.store.size) * 3
        return self.device.type != "cuda" or size <= RESIDENT_SHARE * torch.cuda.mem_get_info(self.device)[0]

    def _upload(self) -> Tensor:
        count = len(self.store)
        resident = torch.empty((count, *self.store.size, 3), dtype=torch.uint8, device=self.device)
        for start in range(0, count, UPLOAD_ROWS):
            stop = min(start + UPLOAD_ROWS, count)
            resident[start:stop] = torch.from_numpy(np.stack(self.store.take(np.arange(start, stop))))
        return resident

    def load(self, plan: Plan) -> Inputs:
        rows = np.arange(len(plan.rows)) if self.resident is None else plan.rows
        slots = np.concatenate([plan.ops[..., None], plan.amounts[..., None], plan.warps], -1, dtype=np.float32)
        inputs = {
            "crops": self.stage(np.column_stack([rows[plan.owners], plan.crops]).astype(np.int32)),
            "slots": self.stage(slots),
            "cutouts": self.stage(plan.cutouts.astype(np.int32)),
        }
        if self.resident is None:
            inputs["images"] = self.stage_images(self.store.take(plan.rows))
        return inputs

    def render(self, inputs: Inputs, dtype: torch.dtype) -> Tensor:
        images = inputs["images"] if self.resident is None else self.resident
        plan = (inputs["crops"], inputs["slots"], inputs["cutouts"])
        return render_views(images, *plan, self.gain, self.offset, sides(self.preprocessing.image_size), dtype)

    @property
    def threads(self) -> int:
        return 2 if self.resident is None else 1
