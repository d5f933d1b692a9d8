"""CUDA graph capture that can pause around work which cannot be captured."""

from collections.abc import Callable
from contextvars import ContextVar

import torch

_pause: ContextVar[Callable[[Callable[[], object]], None] | None] = ContextVar("pause", default=None)


def outside_graphs(work: Callable[[], object]) -> None:
    """Run `work` now or, during a capture, between two graphs at every replay. It must write into existing tensors."""
    if pause := _pause.get():
        pause(work)
    else:
        work()


class Recording[Result]:
    """Captures `function` on the current stream without running it. Each `replay` refreshes the same result."""

    def __init__(self, function: Callable[[], Result]) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self.pieces: list[Callable[[], object]] = []
        token = _pause.set(self._run_between)
        self._begin()
        try:
            self._result = function()
        finally:
            _pause.reset(token)
            self._graph.capture_end()

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # The loader's threads go on using CUDA meanwhile.
        self._graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        self.pieces.append(self._graph.replay)

    def _run_between(self, work: Callable[[], object]) -> None:
        self._graph.capture_end()
        self.pieces.append(work)
        self._begin()

    def replay(self) -> Result:
        for piece in self.pieces:
            piece()
        return self._result
