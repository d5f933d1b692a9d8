"""Training images a second, from files to optimizer step: fastuda beside three baselines. See docs/speed.md."""

import math
import os
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated, Any
from unittest import mock

import checkout  # noqa: F401
import torch
import typer
from contenders import BASELINES, Contender, Remote
from generated import write_data_set
from tables import Save, show
from tabulate import tabulate
from time_to_accuracy import QUICK
from typer import Option

from fastuda.api.data import store_of
from fastuda.api.doctor import describe_machine
from fastuda.api.job import Job, make_job
from fastuda.cli import options
from fastuda.recipes.settings import make_config
from fastuda.runtime.console import is_first_process, say
from fastuda.runtime.storage import write_json
from fastuda.training.team import Team, launched_processes

# Untimed and timed steps of a round.
ROUND = {"cpu": (1, 6), "mps": (5, 20), "cuda": (40, 60)}


def build_cache(job: Job) -> float:
    started = time.perf_counter()
    store_of(job, torch.device(job.config.device))
    return time.perf_counter() - started


def race(entrants: dict[str, dict[str, Any]], rounds: int, device: str) -> dict[str, dict[str, Any]]:
    """Start the contenders one by one, then time them in turns."""
    with ExitStack() as stack:
        remotes, results = {}, {}
        for name, settings in entrants.items():
            remotes[name] = stack.enter_context(closing(Remote(name, settings)))
            results[name] = remotes[name].call("start") | {"seconds": []}
        for _ in range(rounds):
            for name, remote in remotes.items():
                time.sleep(0.3)  # the last contender's loader is still filling its queue
                results[name]["seconds"].append(remote.call("seconds_a_step", *ROUND[device]))
        for name, result in results.items():
            images = 3 * make_config(entrants[name]).batch_size
            result["rates"] = sorted(images / seconds for seconds in result["seconds"])
            result["step"] = median(result.pop("seconds"))
            result["compiling"] = max(0, result.pop("first") - result.pop("first_steps") * result["step"])
            if name != "floor":
                result["loader_ms"] = 1000 * remotes[name].call("loader_seconds") / images
    return results


def pays_off(cost: float, gain: float) -> str:
    return f"from step {max(1, math.ceil(cost / gain)):,}" if gain > 0 else "never"


def compare(method: str, results: dict[str, dict[str, Any]], cache_seconds: float) -> None:
    ours = results["fastuda"]
    rows = [
        [name, median(rates := each["rates"]), f"{rates[0]:.0f} to {rates[-1]:.0f}", each["step"] / ours["step"]]
        + [each.get(key) for key in ("setup", "compiling", "loader_ms")]
        for name, each in results.items()
    ]
    headings = [method, "images/s", "range", "fastuda's lead", "set-up s", "compile s", "loader ms/image"]
    print(f"\n{tabulate(rows, headings, 'github', floatfmt=('', '.0f', '', '.2f', '.1f', '.1f', '.3f'))}\n")
    print("fastuda used", ", ".join(f"{key}={value}" for key, value in ours["backends"].items()))
    for name in ("usual", "tuned"):
        extra = cache_seconds + sum(ours[key] - results[name][key] for key in ("setup", "compiling"))
        print(f"With a cold cache, fastuda is ahead of {name} {pays_off(extra, results[name]['step'] - ours['step'])}.")
    if "streamed" in results:
        print(f"The cache pays off {pays_off(cache_seconds, results['streamed']['step'] - ours['step'])}.")
    if "other" in results:
        compiled, eager = sorted((ours, results["other"]), key=lambda each: not each["backends"]["compile"])
        cost = compiled["compiling"] - eager["compiling"]
        print(f"Compiling pays off {pays_off(cost, eager['step'] - compiled['step'])}.")


def scaling(settings: dict[str, Any], rounds: int) -> dict[str, Any]:
    """All processes together, against one process with the same batch a process."""
    processes, config = (
        launched_processes(),
        make_job(make_config(settings | {"batch_size": launched_processes()})).config,
    )
    share = make_config(settings).batch_size

    def alone() -> float:
        kept = {name: value for name, value in os.environ.items() if not name.endswith(("RANK", "WORLD_SIZE"))}
        with mock.patch.dict(os.environ, kept, clear=True):
            return median(race({"fastuda": settings}, rounds, config.device)["fastuda"]["rates"])

    one = Team(config.device, config.precision).on_first(alone)
    together = Contender("fastuda", settings | {"batch_size": share * processes})
    together.start()
    rate = 3 * share * processes / median(together.seconds_a_step(*ROUND[config.device]) for _ in range(rounds))
    sizes = {"processes": processes, "batch_sizes": [share, together.job.config.batch_size]}
    return sizes | {"fastuda": rate, "one_process": one, "efficiency": rate / (processes * one)}


def main(
    quick: Annotated[bool, Option("--quick", help="ResNet-18 at 112 px, in place of ResNet-50 at 224 px.")] = False,
    json: Annotated[Path | None, Option(help="Write the median rates here.")] = None,
    data: Annotated[str, Option(help="Generated data: office31, visda, domainnet or toy.")] = "office31",
    source: Annotated[Path | None, Option(help="Real images, in place of generated ones.")] = None,
    target: Path | None = None,
    methods: str = "ncl,mcc+leco",
    rounds: int = 5,
    variants: Annotated[bool, Option("--variants", help="Also time streaming, and compiling the other way.")] = False,
    overrides: options.Overrides = None,
    save: Save = False,
) -> None:
    with TemporaryDirectory() as scratch:
        os.environ["FASTUDA_CACHE"] = f"{scratch}/cache"
        if not (source and target):
            source, target = write_data_set(data, Path(scratch))
        settings = {"source": source, "target": target, "pretrained": False, "warmup": 0, "holdout": 0}
        settings |= (QUICK if quick else {}) | options.settings(overrides)
        say(str(describe_machine()))
        rates: dict[str, dict[str, float]] = {}
        summary: list[list[str]] = []
        if launched_processes() == 1:
            job = make_job(make_config(settings))
            cache_seconds = build_cache(job)
            settings["compile"] = job.config.compile is True  # `auto` goes by a run's length, and a race has none
            print(f"Building the cache took {cache_seconds:.1f} s.")
        for method in methods.split(","):
            ours = settings | {"method": method}
            if launched_processes() > 1:
                rates[method] = scaling(ours, rounds)
                say(f"{method}: {rates[method]}")
            else:
                entrants = dict.fromkeys(["fastuda", *BASELINES], ours)
                if variants:
                    entrants |= {"streamed": ours | {"cache": False}, "other": ours | {"compile": not ours["compile"]}}
                results = race(entrants, rounds, job.config.device)
                compare(method, results, cache_seconds)
                spreads = (
                    f"{median(each['rates']):.0f} ({each['rates'][0]:.0f} to {each['rates'][-1]:.0f})"
                    for each in results.values()
                )
                summary.append([f"`{method}`", *spreads])
                rates[method] = {name: median(each["rates"]) for name, each in results.items()}
            if json and is_first_process():
                write_json(json, rates)
        if summary:
            name = "throughput-gpu" if job.config.device == "cuda" else "throughput"
            show(name, ["Images a second", *entrants], summary, save)


if __name__ == "__main__":
    typer.run(main)
