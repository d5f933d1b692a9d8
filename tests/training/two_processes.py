"""Run by test_processes.py, alone and under torchrun: one step of every term, a slow process, then a fault."""

import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import fastuda
from fastuda.api import assembly
from fastuda.evaluation import inference
from fastuda.methods.registry import known_terms
from fastuda.training.engine import Engine
from tests.training.rig import Rig


def fix_batch_norm(job):
    """It would see half the batch."""
    for layer in job.model.network.backbone.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval().train = lambda mode, layer=layer: layer


def one_step_of_each_term(settings):
    results = {}
    for method in ["source", *(name for name, term in known_terms().items() if term.__module__.startswith("fastuda"))]:
        unsure = {f"{method}.threshold": 0.4} if method in ("pl", "fixmatch") else {}
        rig = Rig(settings | {"method": method} | unsure, fix_batch_norm)
        rig.step.count += 6  # so that ramps are above zero
        (values,) = rig.run(range(6, 7))
        # From zero, the optimizer's momentum is made of every update's gradients.
        state = {name: tensor for name, tensor in rig.step.state().items() if not name.startswith("model.backbone")}
        results[method] = {"values": values, "state": state}
    return results


def brought(settings):
    return settings | {"target_labels": [(f"{settings['target']}/red/0.png", "red")]}


def outlast_the_collectives_timeout(settings, out):
    """One process builds its cache, and takes its share of the last survey, more slowly than a collective waits."""

    def slowly(function):
        def slow(*arguments):
            if dist.get_rank() == 0 and function not in delayed:
                delayed.add(function)
                time.sleep(3)
            return function(*arguments)

        return slow

    delayed = set()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
    with (
        mock.patch.object(assembly, "open_images", slowly(assembly.open_images)),
        mock.patch.object(inference, "center_plan", slowly(inference.center_plan)),
    ):
        fastuda.train(**settings, method="source", out=out / "slow")
    dist.distributed_c10d._set_pg_timeout(timedelta(minutes=5))
    assert len(delayed) == (2 if dist.get_rank() == 0 else 0)


def fail_on_the_last_process(settings, out):
    load = Engine.load

    def faulty(engine, stage, draw, step):
        if step == 7 and engine.step.team.rank == 1:
            raise MemoryError
        return load(engine, stage, draw, step)

    Engine.load = faulty
    fastuda.train(**settings, checkpoint_every=2, out=out / "run")


if __name__ == "__main__":
    settings, out = json.loads(sys.argv[1]), Path(sys.argv[2])
    torch.save(one_step_of_each_term(settings), out / f"{os.environ['RANK']}.pt")
    fastuda.train(**brought(settings), freeze_backbone=True, out=out / "frozen")
    fastuda.train(**brought(settings) | {"source": None}, init=out / "frozen", eval_every=6, out=out / "tuned")
    outlast_the_collectives_timeout(settings, out)
    fail_on_the_last_process(settings, out)
