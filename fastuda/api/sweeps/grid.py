"""The runs of a sweep."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from fastuda.api.train import layered_config
from fastuda.methods.registry import check_method, idle_options
from fastuda.recipes import Benchmark
from fastuda.recipes.idle import warn_of_idle_settings
from fastuda.runtime.errors import FastudaError, unknown
from fastuda.runtime.sections import flatten
from fastuda.runtime.storage import PathLike


class Entry(NamedTuple):
    """One run. `row` is its method with any varied settings, and `settings` are what `train` is given."""

    row: str
    task: str
    seed: int
    settings: dict[str, Any]

    def folder(self, out: Path) -> Path:
        row, task = (quote(name.replace(":", "-").replace(" ", ","), safe="+=,") for name in (self.row, self.task))
        return out / task / row / f"seed{self.seed}"


def benchmark_tasks(
    benchmark: Benchmark, wanted: Sequence[str], data: Path, lists: Path | None
) -> dict[str, dict[str, Any]]:
    """Each task's data settings. Given `lists`, every domain must have a list file there."""
    known = benchmark.task_names

    def find(places: list[str]) -> Path:
        for candidate in filter(Path.is_file if lists else Path.exists, ((lists or data) / place for place in places)):
            return candidate
        way_out = "the folder of its lists as --lists" if lists else "the data set's folder as --data"
        raise FastudaError(f"Found none of {', '.join(places)} in {lists or data}. Give {way_out}.")

    tasks = {}
    for task in wanted or known:
        joined, _, target = task.partition(":")
        sources = [name for name in benchmark.domains if name != target] if joined == "rest" else joined.split("+")
        if task not in known and not all(f"{source}:{target}" in known for source in sources):
            raise unknown("task", task, known)
        places = {"target": benchmark.domains[target]}
        places |= {"test": benchmark.tests[target]} if target in benchmark.tests else {}
        found: dict[str, Any] = {"source": [find(benchmark.domains[source]) for source in sources]}
        found |= {role: find(each) for role, each in places.items()}
        # Lists that are kept apart from the images still name them from the data set's folder.
        tasks[task] = found | ({"root": data} if lists else {})
    return tasks


def make_entries(
    methods: Sequence[str],
    tasks: Mapping[str, Mapping[str, Any]],
    seeds: Sequence[int],
    vary: Mapping[str, Sequence[Any]],
    recipe: PathLike | None,
    settings: Mapping[str, Any],
) -> list[Entry]:
    """Every run, validated. A term's options go to the methods that have the term."""
    shared = flatten(settings)
    for key in {"method", "seed"}.intersection([*shared, *vary]):
        raise FastudaError(f"In a sweep, give {key} with --{key}s.")
    for key in shared.keys() & vary.keys():
        raise FastudaError(f"{key} is both set and varied. Do one or the other.")
    for key in (key for key, values in {"methods": methods, "seeds": seeds, **vary}.items() if not len(values)):
        raise FastudaError(f"{key} needs at least one value.")
    for key in idle_options([*shared, *vary], "+".join(methods)):
        raise FastudaError(f"{key} would have no effect, as no method has that term.")
    entries: dict[tuple[str, str, int], Entry] = {}
    for written in methods:
        method = "+".join(check_method(written)) or "source"
        idle = idle_options([*shared, *vary], method)
        keys = [key for key in vary if key not in idle]
        for values, task, seed in product(product(*(vary[key] for key in keys)), tasks, seeds):
            varied = dict(zip(keys, values, strict=True))
            given = {**tasks[task], **{key: shared[key] for key in shared if key not in idle}, **varied}
            given |= {"method": method, "seed": seed}
            (config := layered_config(recipe, given)).term_options()
            if not entries:
                warn_of_idle_settings(shared, config)
            row = " ".join([method, *(f"{key}={value}" for key, value in varied.items())])
            entries[row, task, seed] = Entry(row, task, seed, given)
    return list(entries.values())
