from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fastuda
from fastuda.cli import options
from fastuda.runtime.errors import FastudaError
from fastuda.runtime.text import command

SHOWN_DUPLICATES = 20


def check(
    source: Annotated[Path, Argument(help="Labelled images.")],
    target: Annotated[Path, Argument(help="Images to adapt to.")],
    sheet: Annotated[Path, Option(help="The PNG file for the sheet of views.")] = Path("views.png"),
    image_size: options.ImageSize = None,
    root: options.Root = None,
    replace_prefix: options.ReplacePrefix = None,
    unlabelled_target: options.Unlabelled = False,
) -> None:
    """Count the classes, find unreadable and duplicate images, and draw the training views."""
    given = options.settings(None, **locals())
    from fastuda.cli.show import show_table
    from fastuda.runtime.console import show

    found = fastuda.check(**given)
    counts = [*found.counts.items(), *([("(no label)", (0, found.unlabelled))] if found.unlabelled else [])]
    totals = map(sum, zip(*(pair for _, pair in counts), strict=True))
    show_table(["Class", "Source", "Target"], [*((name, *pair) for name, pair in counts), ("(all)", *totals)])
    print(f"\nTarget images that are also in the source: {len(found.duplicates):,}")
    for in_source, in_target in found.duplicates[:SHOWN_DUPLICATES]:
        show(f"  {in_target} = {in_source}")
    print(f"Images that stand under two classes: {len(found.conflicts):,}")
    for first, second in found.conflicts:
        show(f"  {first} = {second}")
    print(f"Unreadable images: {len(found.unreadable):,}")
    for path, reason in found.unreadable.items():
        show(f"  {path}: {reason}")
    if found.sheet:
        show(f"The sheet of weak and strong views is {found.sheet}.")
    if found.unreadable:
        raise FastudaError("Restore or remove the unreadable images before training.")
    words = options.list_words(root, replace_prefix) + ["--unlabelled-target"] * unlabelled_target
    print(
        f"Next: {command('train', '--source', source, '--target', target, *words, '--freeze-backbone', '--out', 'run')}"
    )
