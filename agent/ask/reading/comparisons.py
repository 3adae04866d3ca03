"""Reads "cars today vs yesterday" as a question, and a follow-up to it."""

import re
from collections.abc import Callable
from dataclasses import replace

from agent.ask.query import Intent, Memory, Query, Subject, Unanswerable, Where
from agent.ask.times.when import When

Read = Callable[[str, Memory | None], Query | Unanswerable]

_VERSUS = re.compile(
    r"(?:^| )(?:vs|compared? (?:to|with)|against(?! the| a)"
    r"|than(?! \d| (?:one|two|three|four|five|six|ten|usual|normal)\b)) "
)
_LISTED = re.compile(
    r"^compare (.+) (?:and|with|to) (.+)|^which (?:day )?was (?:busier|quieter) (.+) or (.+)"
)
_MORE = re.compile(
    r"^(?:was|were|is|are|did|has|have)\b|\b(?:more|fewer|less|(?:it )?(?:busier|quieter)|compare|how does)\b"
)


def read_comparison(words: str, memory: Memory | None, read: Read) -> Query | Unanswerable | None:
    """None if it is no comparison."""
    listed = _LISTED.match(words)
    if len(sides := [*filter(None, listed.groups())] if listed else _VERSUS.split(words, 1)) < 2:
        return None
    left, right = " ".join(_MORE.sub("", sides[0]).split()).removeprefix("how many"), sides[1]
    is_sequel = memory is not None and left in ("", "that", "it", "how is that")
    known = memory if is_sequel and memory else Memory(Query(Intent.COUNT))
    if isinstance(first := known.query if is_sequel else read(f"and how many {left}", known), Unanswerable):
        return first
    first = replace(first, intent=Intent.COUNT, versus=None, event_ids=())
    second = read(f"and {right}", Memory(first))
    # "Saturday vs last Saturday", asked on a Monday, names one day twice.
    if isinstance(second, Query) and second.when == first.when and right.startswith("last "):
        second = read(f"and {right.removeprefix('last ')} before last", Memory(first))
    if isinstance(second, Unanswerable):
        return second
    if any(each.subject.description or each.subject.name for each in (first, second)):
        return Unanswerable("I can compare only what is tracked, such as people or cars.")
    # What only the second side says holds for both, as in "morning vs afternoon yesterday".
    if not is_sequel and isinstance(again := read(f"and {left or 'events'}", Memory(second)), Query):
        first = replace(first, when=again.when if first.when.hours or first.when == When() else first.when)
    first = replace(first, where=second.where) if first.where == Where() else first
    first = replace(first, subject=second.subject) if first.subject == Subject() else first
    return replace(first, intent=Intent.COMPARE, versus=second, notes=first.notes + second.notes)
