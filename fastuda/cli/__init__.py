"""The `fastuda` command. Each subcommand imports what it needs when it runs, which keeps `--help` quick."""

import io
import sys
from collections.abc import Callable

import typer

from fastuda.cli import cache, check, demo, doctor, evaluate, export, methods, predict, report, suggest, sweep, train
from fastuda.cli.command import Command
from fastuda.runtime.errors import FastudaError, Interrupted, machine_errors

app = typer.Typer(
    help="Adapt an image classifier from labelled source images to unlabelled target images.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.demo,
    "check": check.check,
    "train": train.train,
    "eval": evaluate.evaluate,
    "predict": predict.predict,
    "suggest": suggest.suggest,
    "report": report.report,
    "export": export.export,
    "sweep": sweep.sweep,
    "methods": methods.methods,
    "doctor": doctor.doctor,
    "cache": cache.cache,
}
for name, function in COMMANDS.items():
    app.command(name, cls=Command)(function)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the terminal's encoding lacks
    try:
        with machine_errors():
            app(prog_name="fastuda")
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        sys.exit(128 + stop.signal_number)
    except FastudaError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
