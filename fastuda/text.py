"""Keeps the user's text from being read as a formula or a command."""

import re
import shlex


def spreadsheet_safe(cell: str) -> str:
    """A leading apostrophe stops a spreadsheet from running the cell. Plain numbers need none."""
    risky = re.match(r"\s*[=+\-@]|[\t\r]", cell) and not re.fullmatch(r"[+-]?\d+(\.\d+)?", cell)
    return f"'{cell}" if risky else cell


def command(*words: object) -> str:
    return shlex.join(["fastuda", *map(str, words)])
