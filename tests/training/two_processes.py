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
from fastuda.config import make_config
from fastuda.methods.registry import known_terms
from fastuda.training import trainer as trainer_module
from fastuda.training.job import make_job
from fastuda.training.launch import make_accelerator
from fastuda.training.trainer import Trainer


def one_step_of_each_term(settings):
    results = {}
    for method in ["source", *(name for name, term in known_terms().items() if term.__module__.startswith("fastuda"))]:
        unsure = {f"{method}.threshold": 0.4} if method in ("pl", "fixmatch") else {}
        job = make_job(make_config(settings | {"method": method, "warmup": 0} | unsure))
        for layer in job.model.network.backbone.modules():
            if isinstance(layer, nn.BatchNorm2d):  # frozen: it would see half the batch
                layer.eval().train = lambda mode, layer=layer: layer
        trainer = Trainer(job, make_accelerator(job.config))
        trainer.begin(trainer.phases()[0])
        trainer.step.count += 6  # so that ramps are above zero
        (values,) = trainer.run(trainer.phases()[0], range(6, 7))
        gradients = {name: parameter.grad for name, parameter in trainer.step.trained.named_parameters()}
        results[method] = {"values": values, "gradients": gradients, "state": trainer.step.terms.state_dict()}
    return results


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
    slow = {name: slowly(getattr(trainer_module, name)) for name in ("open_feed", "center_plan")}
    with mock.patch.multiple(trainer_module, **slow):
        fastuda.train(**settings, method="source", out=out / "slow")
    dist.distributed_c10d._set_pg_timeout(timedelta(minutes=5))
    assert len(delayed) == (2 if dist.get_rank() == 0 else 0)


def fail_on_the_last_process(settings, out):
    load = Trainer.load

    def faulty(trainer, phase, step):
        if step == 7 and trainer.accelerator.is_last_process:
            raise MemoryError
        return load(trainer, phase, step)

    Trainer.load = faulty
    fastuda.train(**settings, checkpoint_every=2, out=out / "run")


if __name__ == "__main__":
    settings, out = json.loads(sys.argv[1]), Path(sys.argv[2])
    torch.save(one_step_of_each_term(settings), out / f"{os.environ['RANK']}.pt")
    outlast_the_collectives_timeout(settings, out)
    fail_on_the_last_process(settings, out)
