"""What every command does beyond Typer's own."""

import sys
from typing import Any

from typer.core import TyperCommand

from fastuda.cli.options import say_last_wins
from fastuda.runtime.errors import FastudaError

# A second one of these means "this too", where a second number overrides the first, as after a launch script's.
ONLY_ONCE = {
    *("target", "test", "target_labels", "target_classes", "classes", "data", "lists", "weights", "init", "recipe"),
    *("method", "methods", "seeds", "tasks"),
}


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        written = [word.partition("=")[0] for word in args]
        for option in self.params:
            if not option.multiple and sum(map(written.count, option.opts)) > 1 and option.opts[0].startswith("-"):
                if option.name in ONLY_ONCE:
                    raise FastudaError(f"{option.opts[0]} is given more than once, and takes one value. See --help.")
                say_last_wins(option.opts[0])
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as stop:  # Typer exits with 130, and would drop the message
            print(str(stop) or "Interrupted.", file=sys.stderr)
            raise
