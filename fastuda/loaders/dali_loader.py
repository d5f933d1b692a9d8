"""Applies plans with DALI: on the GPU where there is one, else by its CPU operators."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import torch
from nvidia.dali.plugin.pytorch import feed_ndarray
from nvidia.dali.tensors import TensorListCPU

from fastuda.data.store import ImageStore
from fastuda.loaders.dali_graph import argument_tables, placement, views_graph
from fastuda.loaders.loader import Inputs, Loader
from fastuda.loaders.plan import Plan
from fastuda.models.preprocessing import Size
from fastuda.runtime.threads import cores

# The batches that DALI works on ahead of the step. On the CPU they would only take cores from the network.
GPU_QUEUE = 4
CPU_QUEUE = 1


class _Pipeline:
    """Turns the `images` and `tables` of each batch in `loaded` into its `views`."""

    def __init__(self, batch: int, size: Size, device: torch.device) -> None:
        self.device, self.gpu = device, device.type == "cuda"
        self.loaded: Iterator[Inputs] = iter(())
        self.fed: deque[Inputs] = deque()  # DALI reads these in place, so they must live until their views are out
        self.stream = torch.cuda.Stream(device) if self.gpu else None
        self.graph = views_graph(
            source=lambda: self._feed(),
            size=size,
            batch_size=batch,
            num_threads=min(cores(), 8),
            prefetch_queue_depth=GPU_QUEUE if self.gpu else CPU_QUEUE,
            **placement(device),
        )

    def _feed(self) -> list[TensorListCPU]:
        self.fed.append(inputs := next(self.loaded))
        layouts = {"images": "HWC", "tables": ""}
        return [TensorListCPU(inputs[name].numpy(), layout, is_pinned=self.gpu) for name, layout in layouts.items()]

    def __iter__(self) -> Iterator[Inputs]:
        return self

    def __next__(self) -> Inputs:
        output = self.graph.run()[0].as_tensor()
        # A copy, since freeing a tensor that DALI exported synchronises the device, which breaks a graph capture. Its
        # memory belongs to an idle stream, so the copy need not wait for the step that is running.
        with torch.cuda.stream(self.stream):
            views = feed_ndarray(output, torch.empty(output.shape(), dtype=torch.uint8, device=self.device))
        if self.gpu:
            views.record_stream(torch.cuda.current_stream(self.device))
        others = {name: tensor for name, tensor in self.fed.popleft().items() if name not in ("images", "tables")}
        return others | {"views": views}

    def drain(self) -> None:
        self.loaded = iter(())
        deque(self, maxlen=0)
        self.graph.reset()


@dataclass
class DaliLoader(Loader):
    store: ImageStore

    def __post_init__(self) -> None:
        super().__post_init__()
        self.idle: dict[int, _Pipeline] = {}  # by batch size

    def load(self, plan: Plan) -> Inputs:
        images = self.store.take(plan.rows)
        return {
            "images": self.stage_images([images[row] for row in plan.owners]),
            "tables": self.stage(argument_tables(plan, self.preprocessing.image_size)),
        }

    def finish(self, loaded: Iterable[Inputs]) -> Generator[Inputs]:
        """No batch may be larger than the first."""
        rest = iter(loaded)
        if (first := next(rest, None)) is None:
            return
        batch = len(first["images"])
        pipeline = self.idle.pop(batch, None) or _Pipeline(batch, self.preprocessing.image_size, self.device)
        pipeline.loaded = chain([first], rest)
        try:
            yield from pipeline
        finally:
            with suppress(RuntimeError):  # an error in DALI is already on its way, and has ended the pipeline
                pipeline.drain()
                self.idle[batch] = pipeline

    @property
    def threads(self) -> int:
        return 2
