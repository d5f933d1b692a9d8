from pathlib import Path
from typing import Annotated

from typer import Option

import fastuda
from fastuda.cli import options


def train(
    out: Annotated[Path, Option(help="A new folder for the run.")],
    source: options.Sources = None,
    target: Annotated[Path | None, Option(help="Images to adapt to. Any labels serve only the final score.")] = None,
    method: Annotated[
        str | None, Option(help="auto (the default), source, or terms joined by +, as in mcc+leco.")
    ] = None,
    test: Annotated[Path | None, Option(help="Labelled images to report accuracy on, in place of the target.")] = None,
    target_labels: Annotated[Path | None, Option(help="A few labelled target images to train on.")] = None,
    target_classes: Annotated[
        str | None, Option(metavar="A,B|FILE", help="The classes that occur in the target.")
    ] = None,
    init: Annotated[
        Path | None, Option(metavar="RUN", help="Start from a finished run. Then --source is optional.")
    ] = None,
    classes: Annotated[
        str | None, Option(metavar="A,B|FILE", help="Keep the classifier of --weights: its classes.")
    ] = None,
    recipe: Annotated[str | None, Option(help="A benchmark's name, or a TOML file such as RUN/config.toml.")] = None,
    backbone: options.Backbone = None,
    weights: options.Weights = None,
    image_size: options.ImageSize = None,
    steps: options.Steps = None,
    batch_size: Annotated[int | None, Option(help="Images in one view, over all processes. Default: 32.")] = None,
    seed: Annotated[int | None, Option(help="Default: 0.")] = None,
    loader: Annotated[str | None, Option(help="auto, dali, torch or triton.")] = None,
    knn: Annotated[str | None, Option(help="auto, faiss or torch.")] = None,
    freeze_backbone: options.Freeze = False,
    checkpoint_every: Annotated[int | None, Option(help="Steps between checkpoints. Default: 1,000.")] = None,
    eval_every: Annotated[int | None, Option(help="Steps between evaluations, which only go into the log.")] = None,
    plugin: options.Plugins = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out, or start it.")] = False,
    root: options.Root = None,
    replace_prefix: options.ReplacePrefix = None,
    unlabelled_target: options.Unlabelled = False,
    overrides: options.Overrides = None,
) -> None:
    """Train on the source and adapt to the target."""
    given = options.settings(**locals())
    from fastuda.cli.show import show_run
    from fastuda.runtime.console import is_first_process

    run = fastuda.train(**given)
    if is_first_process():
        show_run(run)
