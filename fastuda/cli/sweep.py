from pathlib import Path
from typing import Annotated

from typer import Option

import fastuda
from fastuda.cli import options
from fastuda.runtime.errors import FastudaError


def sweep(
    out: Annotated[Path, Option(help="Folder for the runs and tables. Give it again to continue.")],
    methods: Annotated[str, Option("--methods", "--method", help="Separated by commas.")] = "source,auto,ncl,mcc+leco",
    seeds: Annotated[str, Option(help="Separated by commas.")] = "0",
    recipe: Annotated[str | None, Option(help="office31, office-home, visda, domainnet, or a TOML file.")] = None,
    data: Annotated[Path | None, Option(help="The benchmark's folder.")] = None,
    lists: Annotated[Path | None, Option(help="A folder of the benchmark's image lists.")] = None,
    tasks: Annotated[str, Option(help="Such as amazon:webcam,webcam:amazon. Default: all.")] = "",
    source: options.Sources = None,
    target: Annotated[Path | None, Option(help="Your own images to adapt to.")] = None,
    vary: Annotated[list[str] | None, Option(metavar="KEY=A,B", help="Try each value, as in ncl.k=3,5.")] = None,
    score: Annotated[str | None, Option(help="The score to pick by. Default: estimated_accuracy.")] = None,
    backbone: options.Backbone = None,
    weights: options.Weights = None,
    image_size: options.ImageSize = None,
    steps: options.Steps = None,
    freeze_backbone: options.Freeze = False,
    plugin: options.Plugins = None,
    root: options.Root = None,
    replace_prefix: options.ReplacePrefix = None,
    unlabelled_target: options.Unlabelled = False,
    overrides: options.Overrides = None,
) -> None:
    """Train methods x tasks x seeds, print the table, and pick a method without target labels."""
    given = options.settings(**locals())
    if not all(map(str.isdecimal, _items(seeds))):
        raise FastudaError(f"--seeds takes numbers, as in 0,1,2, not {seeds!r}.")
    given |= {"methods": _items(methods), "tasks": _items(tasks), "seeds": list(map(int, _items(seeds)))}
    given["vary"] = {}
    for each in vary or ():
        ((key, values),) = options.settings([each]).items()
        given["vary"].setdefault(key, []).extend(_items(values))
    from fastuda.runtime.console import show

    results = fastuda.sweep(**given)
    print(results.text("md"))
    print(f"Picks by the label-free score {results.score}:")
    for task, row in results.picks().items():
        show(f"  {task}: {row or 'none, as every run collapsed or lacks this score'}")
    show(f"The table is also in {out / 'results'}.md, .csv and .tex.")


def _items(text: str) -> list[str]:
    return text.replace(",", " ").split()
