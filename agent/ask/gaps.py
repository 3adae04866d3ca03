"""Words the gaps in what was watched: in one line, and in detail."""

from collections.abc import Iterator, Sequence
from datetime import tzinfo

from agent.ask.wording import format_span
from agent.schemas import GapReason
from agent.status import CoverageGap
from agent.times import Span, subtract_spans, total_seconds
from common.text import as_sentence, format_duration, format_list

MAX_GAPS_NAMED = 3
GAP_LABELS: dict[GapReason, str] = {
    "offline": "Camera offline",
    "frozen": "Picture frozen",
    "covered": "Camera covered",
    "down": "Gatepost not running",
    "not_watched": "Not watched",
    "not_analysed": "Not analysed",
    "expired": "Events no longer kept",
    "not_recorded": "Watched but not recorded",
}
MOSTLY_UNWATCHED = 0.75
"""Above this share of the time, it is clearer to say how much was watched than how much was not."""


def summarise_gaps(gaps: Sequence[CoverageGap], asked_s: float, num_cameras: int) -> str:
    """Says in one line what was not watched. `asked_s` is the time searched on each camera."""
    missed = [gap for gap in gaps if gap.reason != "not_recorded"]
    if not missed:
        return f"Watched but not recorded: {_name_cameras(gaps)}." if gaps else ""
    labels = [label for reason, label in GAP_LABELS.items() if any(gap.reason == reason for gap in missed)]
    heading = labels[0] if len(labels) == 1 else f"Not watched ({', '.join(map(_in_sentence, labels))})"
    missed_s, all_s = total_seconds(gap.span for gap in missed), asked_s * num_cameras
    if missed_s <= MOSTLY_UNWATCHED * all_s:
        # Four cameras that were down for the same hour missed one hour, not four.
        spans = [gap.span for gap in missed]
        joined = subtract_spans(Span(min(spans).start, max(span.end for span in spans)), spans, ())
        amount = f"for {format_duration(total_seconds(joined))}{' in all' if len(joined) > 1 else ''}"
    elif all_s - missed_s < 1:
        amount = "for all of that time"
    else:
        amount = f"for most of that time. Only {format_duration(all_s - missed_s)} of video was analysed"
    return as_sentence(f"{heading}: {_name_cameras(missed)}, {amount}")


def describe_gaps(gaps: Sequence[CoverageGap], zone: tzinfo) -> Iterator[str]:
    """Yields one line for each reason for a gap, which names the longest few."""
    for reason, heading in GAP_LABELS.items():
        if with_reason := [gap for gap in gaps if gap.reason == reason]:
            longest = sorted(with_reason, key=lambda gap: gap.span.start - gap.span.end)[:MAX_GAPS_NAMED]
            named = [f"{gap.camera} {format_span(gap.span, zone)}" for gap in with_reason if gap in longest]
            if len(with_reason) > len(named):
                named.append(f"and {len(with_reason) - len(named):,} more")
            yield f"{heading}: {'; '.join(named)}."


def _name_cameras(gaps: Sequence[CoverageGap]) -> str:
    names = list(dict.fromkeys(gap.camera for gap in gaps))
    return format_list(names) if len(names) <= MAX_GAPS_NAMED else f"{len(names)} cameras"


def _in_sentence(label: str) -> str:
    if label == GAP_LABELS["not_watched"]:
        return "no video"
    return label if label.startswith("Gatepost") else label.lower()
