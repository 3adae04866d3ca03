"""The choices that the shared filter form offers."""

from dataclasses import dataclass

from agent.language.vocabulary import KIND_OF_LABEL
from agent.query.reading import KnownNames
from agent.service import Agent

LABEL_CHOICES = tuple((label.value, kind.many.capitalize()) for label, kind in KIND_OF_LABEL.items())


@dataclass(frozen=True, slots=True)
class FilterOptions:
    names: KnownNames
    has_opening_hours: bool
    has_location: bool
    labels: tuple[tuple[str, str], ...] = LABEL_CHOICES
    """Each label, with the text that is shown for it."""


def filter_options(agent: Agent) -> FilterOptions:
    context = agent.parse_context()
    calendar = context.calendar
    return FilterOptions(context.names, bool(calendar.opening_hours), calendar.location is not None)
