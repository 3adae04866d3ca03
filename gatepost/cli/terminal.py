"""Writes to the terminal. Text from models, files and users is never read as markup or escape codes."""

import json
import logging
import re
import sys
from dataclasses import asdict
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from common.text import printable

_BREAKS = re.compile(r"\s*[\n\r\t\u2028\u2029]\s*")
_PIPED_WIDTH = 10_000

# One console, so that a line of the log is written above a progress bar and not through it.
stderr = Console(stderr=True, markup=False, emoji=False, highlight=False)


def line(text: str, style: str = "") -> Text:
    """Returns the text as one printable line."""
    return Text(printable(_BREAKS.sub(" ", text)), style)


def fold_last_column(rows: Table) -> Table:
    """Makes the last column wrap, and limits the width of the others."""
    for column in rows.columns[:-1]:
        column.no_wrap, column.max_width = True, 32
    rows.columns[-1].overflow = "fold"
    return rows


def show(content: RenderableType = "") -> None:
    """Prints on stdout. Only a terminal gets wrapped lines: in a pipe, one row is one line."""
    width = None if sys.stdout.isatty() else _PIPED_WIDTH
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    with console.capture() as capture:
        console.print(content)
    print(re.sub(r" +\n", "\n", capture.get()), end="", flush=True)


def show_line(text: str, style: str = "") -> None:
    show(line(text, style))


def show_text(text: str) -> None:
    """Prints text on stdout, with its line breaks. It flushes, so that typer handles a closed pipe."""
    print(printable(text), flush=True)


def show_partial(text: str) -> None:
    print(printable(text), end="", flush=True)


def show_json(document: object) -> None:
    """Prints one JSON document, which may hold pydantic models and dataclasses."""
    print(json.dumps(document, indent=2 if sys.stdout.isatty() else None, default=_as_dict), flush=True)


def _as_dict(value: Any) -> dict[str, Any]:
    from pydantic import BaseModel  # `--help` does not need it.

    return value.model_dump(mode="json") if isinstance(value, BaseModel) else asdict(value)


def show_result(as_json: bool, document: object, *lines: str) -> None:
    """Prints the document for `--json`, and otherwise the lines."""
    if as_json:
        show_json(document)
        return
    for text in lines:
        show_line(text)


def note(text: str) -> None:
    stderr.print(line(text), soft_wrap=True)


def warn(text: str) -> None:
    stderr.print(Text.assemble(("warning: ", "yellow"), line(text)), soft_wrap=True)


def show_error(text: str) -> None:
    stderr.print(Text.assemble(("error: ", "bold red"), line(text)), soft_wrap=True)


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().isEnabledFor(logging.DEBUG):
            stderr.print(Text(printable(f"{record.name}: {self.format(record)}")), soft_wrap=True)
            return
        cause = f": {record.exc_info[1]}" if record.exc_info else ""
        write = warn if record.levelno >= logging.WARNING else note
        write(record.getMessage() + cause)


_handler = _LogHandler()


def start_logging(level: str) -> None:
    logging.getLogger().addHandler(_handler)
    logging.getLogger().setLevel(level.upper())
