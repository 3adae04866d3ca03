"""`bench`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from gatepost.cli import common, terminal
from gatepost.cli.common import Json
from gatepost.cli.models.running import Bits, Kv
from gatepost.errors import FAILED, CommandError

if TYPE_CHECKING:
    from gatepost.bench.results import Report

Models = Annotated[
    list[str] | None,
    Option(metavar="M", help="For the built-in engine: auto (the default), none, or a model. Repeatable."),
]
Engines = Annotated[list[str] | None, Option(metavar="NAME", help="One from engine list. Repeatable.")]


def bench(
    model: Models = None,
    engine: Engines = None,
    bits: Bits = None,
    kv: Kv = None,
    footage: Annotated[
        Path | None, Option(metavar="DIR", help="Labelled clips, for scene questions.")
    ] = None,
    rounds: Annotated[int, Option(min=1, max=100, metavar="N", help="Of timing, after a warm-up.")] = 5,
    no_tasks: Annotated[bool, Option("--no-tasks", help="Only time them.")] = False,
    out: Annotated[Path, Option(metavar="DIR", help="Where the report goes.")] = Path(),
    as_json: Json = False,
) -> None:
    """Compare engines and models on this machine, and write a report."""
    from gatepost.bench.running import compare
    from gatepost.bench.scenes import FILE_NAME, read_scenes
    from gatepost.bench.trial import Programme
    from gatepost.cli.models.running import read_choice

    settings = common.start()
    choices = [
        read_choice(None if name == "auto" else name, bits, None, kv, None)
        for name in dict.fromkeys(model or ["auto"])
        if name != "none"
    ]
    if not (choices or engine):
        raise CommandError("there is nothing to compare: name a --model or an --engine")
    if not (out.is_dir() and os.access(out, os.W_OK)):
        raise CommandError(f"--out: {out} is not a folder that you can write to")
    if footage is None and settings.footage and (settings.footage / FILE_NAME).is_file():
        footage = settings.footage
    scenes = read_scenes(footage) if footage and not no_tasks else []
    report = compare(settings, choices, engine or [], Programme(rounds, not no_tasks, scenes, terminal.note))
    page = _write(report, out)
    terminal.show_json(report.model_dump(mode="json")) if as_json else _show(report)
    terminal.note(f"Wrote {page}, and its figures beside it. They hold no picture, address or key.")
    raise typer.Exit(FAILED if any(each.fault for each in report.entries) else 0)


def _show(report: Report) -> None:
    from rich.table import Column, Table

    from gatepost.bench.showing import cost_rows, task_rows

    table = Table(Column(), *(Column(terminal.line(each.name)) for each in report.entries), box=None)
    for row in (*cost_rows(report), *task_rows(report)):
        table.add_row(row.title, *(cell.text if cell else "-" for cell in row.cells))
    terminal.show_text(report.hardware)
    terminal.show(table)
    for entry in report.entries:
        for note in filter(None, (*entry.notes, entry.fault)):
            terminal.show(terminal.line(f"{entry.name}: {note}"))


def _write(report: Report, folder: Path) -> Path:
    """An earlier report is never written over."""
    from itertools import count

    from gatepost.bench.showing import as_page

    pages = (folder / f"gatepost-bench-{report.day}{f'-{n}' * (n > 1)}.html" for n in count(1))
    page = next(each for each in pages if not (each.exists() or each.with_suffix(".json").exists()))
    page.with_suffix(".json").write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    page.write_text(as_page(report), encoding="utf-8")
    return page
