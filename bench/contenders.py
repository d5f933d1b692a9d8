"""Each contender of the throughput benchmark runs in a process of its own, so that no setting leaks into another."""

import multiprocessing
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import baselines
import torch
from plain_loop import PlainLoop

from fastuda.api.assembly import assemble
from fastuda.api.job import make_job
from fastuda.loaders.loader import to_device
from fastuda.recipes.settings import BACKEND_SETTINGS, make_config
from fastuda.runtime.devices import DTYPES
from fastuda.training.replay import EAGER_STEPS
from fastuda.training.team import Team

BASELINES = ("usual", "tuned", "floor")
LOADER_BATCHES = 10


class Contender:
    """`name` is a baseline's, or any other for fastuda with these settings."""

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        started = time.perf_counter()
        self.job = job = make_job(make_config(settings))
        self.device, self.engine = torch.device(job.config.device), None
        self.step: Callable[[], object]
        if name == "floor":
            self.step = baselines.floor(job, self.device)
        elif name in BASELINES:
            self.loop = loop = PlainLoop(job, tuned=name == "tuned")
            for term in loop.terms:
                term.begin(baselines.random_survey(term.context, self.device))
            self.step = lambda: loop.step(loop.terms)
        else:
            (self.stage,), self.engine, _ = assemble(job, Team(job.config.device, job.config.precision))
            for term in self.engine.step.trained["terms"].values():
                term.begin(baselines.random_survey(term.context, self.device))
            steps = self.engine.run(self.engine.runner(self.stage, 10**9), range(10**9))

            def step() -> None:
                values = next(steps)
                self.taken += 1
                if self.taken % job.config.log_every == 0:  # as the loop does
                    torch.stack(list(values.values())).tolist()

            self.step, self.taken = step, 0
        self.setup_seconds = time.perf_counter() - started

    def seconds_a_step(self, lead: int, steps: int) -> float:
        """The `lead` untimed steps use up what the loader prefetched while this contender was idle."""
        marks = []
        for count in (lead, steps):
            for _ in range(count):
                self.step()
            if self.device.type != "cpu":
                torch.accelerator.synchronize()
            marks.append(time.perf_counter())
        return (marks[1] - marks[0]) / steps

    def start(self) -> dict[str, Any]:
        """Take the steps that compile and capture."""
        first = EAGER_STEPS + 1 if self.job.config.cuda_graphs else 2
        return {
            "setup": self.setup_seconds,
            "first_steps": first,
            "first": first * self.seconds_a_step(0, first),
            "backends": self.job.config.model_dump(include=BACKEND_SETTINGS),
        }

    def loader_seconds(self) -> float:
        """Processor time for one step's views, with nothing else running."""
        if self.engine is None:
            return self.loop.loader_seconds(LOADER_BATCHES)
        engine, started = self.engine, time.process_time()
        draw = engine.planner.over(self.stage.streams)
        for inputs in engine.loader.finish(engine.load(self.stage, draw, step) for step in range(LOADER_BATCHES)):
            engine.loader.render(to_device(inputs, self.device), DTYPES[self.job.config.precision])
        return (time.process_time() - started) / LOADER_BATCHES


def _serve(pipe: Connection, name: str, settings: dict[str, Any]) -> None:
    contender = Contender(name, settings)
    for method, arguments in iter(pipe.recv, None):
        pipe.send(getattr(contender, method)(*arguments))


class Remote:
    """A Contender in a child process."""

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["__main__", __name__])  # so that torch is imported once for all contenders
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, name, settings))
        self.process.start()
        theirs.close()

    def call(self, method: str, *arguments: Any) -> Any:
        self.pipe.send((method, arguments))
        return self.pipe.recv()

    def close(self) -> None:
        if self.process.is_alive():
            self.pipe.send(None)
        self.process.join(30)
        self.process.kill()
