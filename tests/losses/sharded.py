"""Run by test_sharded.py under torchrun: each form of the sharded instance loss against the dense float64 one."""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from fastuda import losses
from tests.losses.test_fused import check, differentiate, draw

NAME = "instance_correlation"
sharded = partial(losses.instance_correlation, sharded=True)


def work(function, inputs):
    with FlopCounterMode(display=False) as counter:
        differentiate(function, inputs)
    return counter.get_total_flops()


dist.init_process_group("gloo")
for form in ("torch", "triton"):
    with losses.use(form):
        # Rows that do not divide evenly, a batch of two tiles, one row a process, and fewer rows than processes.
        for batch, bank in ((9, 203), (35, 70), (5, dist.get_world_size()), (5, 1)):
            check(NAME, draw(NAME, batch, 16, bank=bank), "cpu", sharded, floor=1e-6)
        check(NAME, draw(NAME, 3, 4, bank=50), "cpu", sharded, tolerance=1e-3, temperature=0.01, off_diagonal=4)
        if dist.get_world_size() == 2:
            check(NAME, draw(NAME, 9, 16), "cpu", torch.compile(sharded, fullgraph=True, backend="aot_eager"))
inputs = draw(NAME, 8, 16, bank=400)
share = work(sharded, inputs) / work(losses.instance_correlation, inputs)
Path(sys.argv[1], str(dist.get_rank())).write_text(str(share))
dist.destroy_process_group()
