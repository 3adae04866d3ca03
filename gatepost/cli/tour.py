"""The demo: analyses a sample with the real models, and asks about it."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

from agent.results import Analysis
from common.drafts import draft_folder
from gatepost.cli import listing, terminal
from gatepost.cli.analysis import analyze_all
from gatepost.connect import connect
from gatepost.demo.sample import SIX_VISITORS, choose_sample
from gatepost.requests.footage import AnalyzeOptions, AskRequest
from gatepost.settings import Settings
from vlm_engine.hub import cache_folder
from web.wording import plural


@contextmanager
def throwaway_data(settings: Settings) -> Iterator[Settings]:
    """Made-up events must never mix with the owner's."""
    with draft_folder(Path(tempfile.gettempdir())) as folder:
        yield settings.model_copy(update={"data": folder / "data", "database_url": None, "broker_url": None})


def run_tour(settings: Settings, video: Path | None) -> int:
    """Returns the exit status."""
    sample = choose_sample(video, settings.footage, cache_folder() / "demo", SIX_VISITORS)
    if sample.credit:
        terminal.show(terminal.line(sample.credit))
        terminal.show()
    # The samples carry no date that means anything, so they are placed just before now.
    start = None if video else datetime.now(UTC).replace(second=0, microsecond=0) - timedelta(minutes=5)
    options = AnalyzeOptions(camera="demo", start=start, detector=settings.detector)
    with connect(settings, write=True) as service:
        report = analyze_all(
            service,
            [sample.path],
            settings.data,
            options,
            lambda found: listing.show_analysis(found, settings.timezone),
        )
        if report.analyses:
            question = _question(report.analyses)
            terminal.show(terminal.line(f'gatepost ask "{question}"', "bold"))
            terminal.show_text(service.call(AskRequest(text=question)).answer)
            terminal.show()
    return report.status


def _question(analyses: Sequence[Analysis]) -> str:
    seen = Counter(track.label for found in analyses for event in found.events for track in event.tracks)
    return f"How many {plural(seen.most_common(1)[0][0])} were there?" if seen else "What happened?"
