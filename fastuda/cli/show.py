"""Results as the commands print them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.table import Column, Table

from fastuda.cli.options import list_words
from fastuda.runtime.console import show, stdout
from fastuda.runtime.errors import some
from fastuda.runtime.text import command, printable

if TYPE_CHECKING:
    from fastuda.api.run import Run


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    columns = (
        Column(heading, justify="left" if place < text_columns else "right", overflow="fold")
        for place, heading in enumerate(headings)
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    stdout.print(table)


def _accuracy(metrics: dict[str, Any]) -> str:
    return (
        f"accuracy {metrics['accuracy']:.1f}%, mean class accuracy {metrics['mean_class_accuracy']:.1f}%, "
        f"on {metrics['labelled_images']:,} images"
    )


def show_run(run: "Run") -> None:
    metrics = run.metrics
    if metrics["steps"]:
        setup = sum(metrics["seconds"].get(part, 0) for part in ("prepare", "setup"))
        rate = f"{metrics['images_per_second']:,.0f} images/s, after {setup:,.1f} s of set-up"
        show(f"Trained {metrics['steps']:,} steps at {rate}, into {run.folder}")
    else:
        show(f"Fitted the head in {sum(metrics['seconds'].values()):,.1f} s, into {run.folder}")
    role = "Test" if run.config.test else "Target"
    print(
        "The target has no labels, so its true accuracy is unknown."
        if metrics["accuracy"] is None
        else f"{role} {_accuracy(metrics)}"
    )
    if metrics["collapse"]:
        print(f"The run collapsed: {metrics['collapse']}")
    if metrics["verdict"]:
        largest = Counter(metrics["class_shares"]).most_common()
        shares = (f"{name} {share:.0%}" for name, share in largest)
        print(f"Estimated accuracy, from no target labels: {metrics['estimated_accuracy']:.0f}%")
        show(f"Estimated class shares: {some(shares, len(largest), limit=6)}")
        print(metrics["verdict"])
    lists = list_words(run.config.root, run.config.replace_prefix)
    print(f"Next: {command('report', run.folder)}")
    print(f"      {command('predict', run.folder, run.config.target, *lists, '--out', 'predictions.csv')}")


def show_evaluation(metrics: dict[str, Any]) -> None:
    show_table(["Class", "Accuracy"], ([name, f"{value:.1f}%"] for name, value in metrics["class_accuracy"].items()))
    print(f"\nOverall {_accuracy(metrics)}")
    if metrics["h_score"] is not None:
        print(f"H-score {metrics['h_score']:.1f}%, for abstaining on the classes that the model lacks")
    between = metrics["inter_class_variance"]
    print(f"Intra-class variance {metrics['intra_class_variance']:.4f}", end="")
    print("" if between is None else f", inter-class variance {between:.4f}")
