"""The `fastuda` command. Each subcommand imports what it needs when it runs, which keeps `--help` quick."""

import io
import sys

import typer

from fastuda.cli import check, demo, doctor, evaluate, export, methods, predict, report, sweep, train
from fastuda.errors import FastudaError, Interrupted, machine_errors

app = typer.Typer(
    help="Adapt an image classifier from labelled source images to unlabelled target images.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("demo")(demo.demo)
app.command("check")(check.check)
app.command("train")(train.train)
app.command("eval")(evaluate.evaluate)
app.command("predict")(predict.predict)
app.command("report")(report.report)
app.command("export")(export.export)
app.command("sweep")(sweep.sweep)
app.command("methods")(methods.methods)
app.command("doctor")(doctor.doctor)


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
