"""CUDA graphs on the CPU, and a term that none could hold."""

import contextlib
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastuda.methods import Term


class Peeks(Term, name="peeks"):
    def forward(self, outputs):
        return {"value": outputs.weak.z.sum() * outputs.weak.z.sum().item()}


class PretendGraph(TorchDispatchMode):
    """A CUDA graph's contract on the CPU: a capture has no effect, and a replay repeats the operators on the very same
    tensors, without running any Python of the step's."""

    def capture_begin(self, **options):
        self.calls, self.undo = [], []
        self.__enter__()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a host read during capture"
        if operator.namespace == "profiler":
            return operator(*args, **kwargs or {})
        # The schema does not say that BatchNorm writes to its running statistics.
        hidden = ("running_mean", "running_var")
        for spec, value in [*zip(operator._schema.arguments, args, strict=False), (None, (kwargs or {}).get("out"))]:
            if spec is None or spec.name in hidden or (spec.alias_info and spec.alias_info.is_write):
                self.undo += [(each.data, each.clone()) for each in tree_leaves(value) if torch.is_tensor(each)]
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        for tensor, value in reversed(self.undo):
            tensor.data.copy_(value)

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self.calls:
            if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
                for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.data.copy_(new.view_as(old))


def pretend_cuda_graphs(monkeypatch):
    stream = SimpleNamespace(wait_stream=lambda other: None)
    idle = ["Stream", "current_stream", "synchronize", "graph_pool_handle", "set_sync_debug_mode"]
    stand_ins = {"CUDAGraph": PretendGraph, "stream": contextlib.nullcontext} | dict.fromkeys(idle, lambda *_: stream)
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
