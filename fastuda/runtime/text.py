"""Keeps the user's text from being read as a formula, a command, markup or a terminal's codes."""

import os
import re
import shlex

# Control characters, those that turn the text's direction, and bytes of a file name that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    return _UNPRINTABLE.sub(lambda found: "".join(f"\\x{byte:02x}" for byte in _bytes(found[0])), str(text))


def _bytes(character: str) -> bytes:
    return os.fsencode(character) if "\udc80" <= character <= "\udcff" else character.encode(errors="surrogatepass")


def spreadsheet_safe(cell: str) -> str:
    """A leading apostrophe stops a spreadsheet from running the cell. Plain numbers need none."""
    risky = re.match(r"\s*[=+\-@]|[\t\r]", cell) and not re.fullmatch(r"[+-]?\d+(\.\d+)?", cell)
    return f"'{cell}" if risky else cell


def markdown_safe(text: str) -> str:
    """An underscore inside a word means nothing in Markdown, and stays as it is."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def command(*words: object) -> str:
    """A line to paste into a shell."""

    def quoted(word: str) -> str:
        if not _UNPRINTABLE.search(word):
            return shlex.quote(word)
        return "$'" + printable(re.sub(r"[\\']", r"\\\g<0>", word)) + "'"

    return " ".join(["fastuda", *(quoted(str(word)) for word in words)])
