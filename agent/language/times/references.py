"""Settles "that day", "that night" and "those days" where the same sentence names the days."""

from dataclasses import replace

from agent.language.times.terms import Bound, ClockRange, DayPart, Days, EachWeek, Said, Step, Stretch
from agent.query.calendar import TimeError


def without_references(said: list[Said]) -> list[Said]:
    """Leaves out the "that day" of "she was due on Friday afternoon. Did she come that day?".

    With no days before it, it stays, and means the days of the previous question.
    """
    kept: list[Said] = []
    for each in said:
        term = each.term
        has_days = any(isinstance(other.term, Days | EachWeek | Stretch) for other in kept)
        if each.text.endswith(" then") and (not has_days or each.text.startswith("from")):
            raise TimeError(f'Say which time "{each.text}" means.')
        if not (has_days and isinstance(term, Days) and term.reference == Step("day", 0, None)):
            kept.append(each)
            continue
        clocks = [other.text for other in said if isinstance(other.term, Bound | ClockRange)]
        if len(clocks) > 1:
            raise TimeError(f'Give either "{clocks[0]}" or "{clocks[1]}" as the hours of "{each.text}".')
        last = kept[-1]
        if isinstance(last.term, DayPart) and last.text == last.term.name:  # The end of "Friday afternoon".
            kept.pop()
        if term.part:
            kept.append(replace(each, term=term.part))
    return kept
