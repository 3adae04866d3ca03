"""A report as rows of figures, and as one page that needs no other file."""

from collections.abc import Iterator
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from gatepost.bench import speed
from gatepost.bench.results import Entry, Report, Spread

TIMINGS = {
    "first_token_s": ("First token, s", "{:.2f}", False),
    "prefill_tps": ("Prefill, tokens/s", "{:,.0f}", True),
    "decode_tps": ("Decode, tokens/s", "{:,.1f}", True),
    "frame_s": ("A frame, s", "{:.2f}", False),
}
TASKS = {
    "triage": "Triage",
    "duplicates": "Duplicate events",
    "queries": "Query parsing",
    "tools": "Tool choice",
    "json": "JSON, unaided",
    "injection": "Planted instructions",
    "scenes": "Scene questions",
}


@dataclass(frozen=True)
class Cell:
    value: float
    text: str
    aside: str = ""


@dataclass(frozen=True)
class Row:
    title: str
    more_is_better: bool
    cells: list[Cell | None]
    """One for each entry."""
    most: float = 0
    baseline: int | None = None

    @property
    def scale(self) -> float:
        return self.most or max(cell.value for cell in self.cells if cell) or 1


def cost_rows(report: Report) -> list[Row]:
    rows = [
        Row(title, is_gain, [_timing(each, key, form) for each in report.entries])
        for key, (title, form, is_gain) in TIMINGS.items()
    ]
    peaks = [Cell(each.peak_mb, f"{each.peak_mb:,}") if each.peak_mb else None for each in report.entries]
    return [row for row in (*rows, Row("Peak memory, MB", False, peaks)) if any(row.cells)]


def task_rows(report: Report) -> Iterator[Row]:
    for name, title in TASKS.items():
        scores = [next((task for task in each.tasks if task.task == name), None) for each in report.entries]
        if known := next(filter(None, scores), None):
            cells = [Cell(each.passed, f"{each.passed} of {each.cases}") if each else None for each in scores]
            yield Row(title, True, cells, known.cases, known.baseline)


def as_page(report: Report) -> str:
    templates = Environment(
        loader=PackageLoader("gatepost.bench", "."), autoescape=True, undefined=StrictUndefined
    )
    return templates.get_template("report.html").render(
        report=report, costs=cost_rows(report), tasks=list(task_rows(report)), titles=TASKS, speed=speed
    )


def _timing(entry: Entry, key: str, form: str) -> Cell | None:
    spread: Spread | None = getattr(entry.speed, key, None)
    if spread is None:
        return None
    return Cell(
        spread.median, form.format(spread.median), f"{form} to {form}".format(spread.least, spread.most)
    )
