"""`fastuda.sweep`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastuda.api.run import Run
from fastuda.api.sweeps.grid import benchmark_tasks, make_entries
from fastuda.api.sweeps.results import Results, tables
from fastuda.api.sweeps.runner import run_entries
from fastuda.data.memory import Data, in_memory, several
from fastuda.evaluation.scores import DEFAULT_SCORE, SCORES
from fastuda.methods.plugins import Plugins, listed, load_plugins
from fastuda.recipes import read_benchmark
from fastuda.runtime.errors import FastudaError, some, unknown
from fastuda.runtime.storage import PathLike, user_path, utf8_path


def _data_name(data: Data, role: str) -> str:
    return "+".join(role if in_memory(each, role) else Path(each).stem for each in (data if several(data) else [data]))


def sweep(
    *,
    out: PathLike,
    methods: Sequence[str] = ("source", "auto", "ncl", "mcc+leco"),
    seeds: Sequence[int] = (0,),
    recipe: PathLike | None = None,
    data: PathLike | None = None,
    lists: PathLike | None = None,
    tasks: Sequence[str] = (),
    vary: Mapping[str, Sequence[Any]] | None = None,
    score: str = DEFAULT_SCORE,
    plugin: Plugins = (),
    **settings: Any,
) -> Results:
    """Train methods x tasks x seeds into `out`, skipping finished runs and continuing interrupted ones.

    The tasks are those of a benchmark's `recipe` with its images in `data`, or the one of `source` and `target`.
    `vary` maps settings to the values to try, and the other keywords are settings of every run.
    """
    load_plugins(plugin)
    if score not in SCORES:
        raise unknown("score", score, SCORES)
    folder, benchmark = utf8_path(user_path(out)), read_benchmark(recipe) if recipe else None
    own = "source" in settings and "target" in settings
    if own and not (data or tasks or lists):
        found: Mapping[str, Mapping[str, Any]] = {
            ":".join(_data_name(settings[role], role) for role in ("source", "target")): {}
        }
    elif benchmark and data and not settings.keys() & {"source", "target"}:
        found = benchmark_tasks(benchmark, tasks, user_path(data), user_path(lists) if lists else None)
    else:
        raise FastudaError("Give either --source and --target, or a benchmark's --recipe and its folder as --data.")

    entries = make_entries(methods, found, seeds, vary or {}, recipe, settings)
    for table in tables(folder).values():
        table.check()
    failures = run_entries(entries, recipe, folder, listed(plugin))
    runs = [
        (entry, None if entry.folder(folder) in failures else Run(entry.folder(folder)).metrics) for entry in entries
    ]
    results, finished = Results(runs, benchmark, score), len(failures) < len(entries)
    if finished:
        results.write(folder)
    if failures:
        kept = f" The table of the others is {folder / 'results.md'}." if finished else ""
        first = some((f"{place}: {error}" for place, error in failures.items()), len(failures), limit=1)
        raise FastudaError(f"{len(failures)} of {len(entries)} runs failed.{kept} {first}")
    return results
