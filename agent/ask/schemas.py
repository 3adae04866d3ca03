"""Answers and stored conversations. Their JSON is public: keys may be added, never renamed."""

from collections.abc import Sequence
from datetime import time

from pydantic import Field

from agent.query.describe import FilterPart
from agent.query.reading import Reading
from agent.query.rule import Rule, Schedule
from agent.schemas import Evidence, Figure, Gap, Result, Timestamp, Window


class ProposedRule(Result):
    """The rule or the schedule that "yes" saves."""

    text: str
    rule: Rule | None = None
    schedule: Schedule | None = None


class Answer(Result):
    """The answer to a question."""

    answer: str
    """The whole text: `headline`, the events, `details` and `gap_summary`."""
    headline: str = Field(default_factory=lambda fields: fields["answer"])
    """The answer itself, in a sentence or two."""
    details: list[str] = Field(default_factory=list)
    """What was searched, and anything else that the reader should know."""
    gap_summary: str = ""
    """One line on `gaps`."""
    gap_details: list[str] = Field(default_factory=list)
    """One line for each reason in `gaps`."""
    window: Window | None = None
    count: int | None = None
    event_ids: list[int] = Field(default_factory=list)
    gaps: list[Gap] = Field(default_factory=list)
    intent: str | None = None
    windows: list[Window] = Field(default_factory=list)
    """The parts of `window` that were searched."""
    evidence: list[Evidence] = Field(default_factory=list)
    """The events that the text shows, in its order."""
    figures: list[Figure] = Field(default_factory=list)
    seconds: float | None = None
    value: float | None = None
    """For an average, the mean."""
    time_of_day: time | None = None
    """For a usual time, that time."""
    backlog: int = 0
    """The number of events in the window that the models have not indexed or described yet."""
    notes: list[str] = Field(default_factory=list)
    reading: Reading = Reading(status="understood")
    parts: list[FilterPart] = Field(default_factory=list)
    """The reading of a question in words, one part for each chip."""
    proposal: ProposedRule | None = None
    turn: int | None = None
    """The id of the stored turn, in a conversation."""

    def with_replies(self, lines: Sequence[str]) -> "Answer":
        """Returns a copy whose text ends with how to reply. That is not in `details`: a page has buttons."""
        return self.model_copy(update={"answer": "\n".join([self.answer, *lines])})

    def with_notes(self, notes: Sequence[str]) -> "Answer":
        """Returns a copy with more notes, which its text has on one line before the gaps."""
        if not notes:
            return self
        line, ending = " ".join(notes), f"\n{self.gap_summary}" if self.gap_summary else ""
        text = f"{self.answer.removesuffix(ending)}\n{line}{ending}"
        return self.model_copy(
            update={"answer": text, "details": [*self.details, line], "notes": [*self.notes, *notes]}
        )


def plain_answer(headline: str, details: Sequence[str] = (), intent: str | None = None) -> Answer:
    """Makes an answer that is only text."""
    text = "\n".join([headline, *details])
    return Answer(answer=text, headline=headline, details=list(details), intent=intent)


class Turn(Result):
    """A stored question and its answer."""

    id: int
    asked_at: Timestamp
    question: str
    answer: Answer


class Conversation(Result):
    id: str
    turns: list[Turn]
    """Oldest first."""


class ConversationSummary(Result):
    id: str
    title: str
    """The first question."""
    started: Timestamp
    updated: Timestamp
    turns: int


class EvidencePage(Result):
    """Some of the events that an answer is based on, newest first."""

    evidence: list[Evidence]
    total: int
    next_offset: int | None
