"""The site against which the parser's tests read their sentences."""

from datetime import UTC, datetime

from agent.language.parser import parse
from agent.language.times import read_opening_hours
from agent.query.calendar import Calendar
from agent.query.question import ConversationState, EventRef
from agent.query.reading import KnownNames, ParseContext
from agent.times import Span

NOW = datetime(2026, 3, 4, 15, 30, tzinfo=UTC)
"""A Wednesday."""
NAMES = KnownNames(
    cameras=("porch", "gate", "shop", "Backyard"),
    zones={"stockroom": ("shop",)},
    lines={"entrance": ("shop",)},
    things=("our van",),
    destinations={"Telegram": (1,), "Family": (2, 3)},
)
PERSON = {"labels": ["person"]}
VAN = {"labels": ["bus", "car", "truck"]}
VEHICLES = {"labels": ["bus", "car", "motorcycle", "truck"]}
PORCH, GATE, SHOP = ({"cameras": [name]} for name in NAMES.cameras[:3])
STOCKROOM, ENTRANCE = SHOP | {"zones": ["stockroom"]}, SHOP | {"lines": ["entrance"]}


def site(names=NAMES, now=NOW, zone=UTC):
    calendar = Calendar(zone, None, read_opening_hours("mon-sat 9-17"))
    return ParseContext(names, now, calendar, has_live_cameras=True)


SITE = site()


def understood(text, expect="either", state=None, context=SITE):
    """Returns the form of a sentence that must be understood."""
    parsed = parse(text, context, expect, state)
    assert parsed.status == "understood", parsed.message
    return parsed.form


def fields(form):
    return form.model_dump(mode="json", exclude_defaults=True)


def searched(form, context=SITE):
    """Returns the time that a form selects, as text such as "3 00:00 to 4 00:00" for 3 March."""
    spans = form.spans(Span(datetime(2026, 1, 1, tzinfo=UTC), context.now), context.now, context.calendar)
    return ", ".join(" to ".join(f"{at.day} {at:%H:%M}" for at in (each.start, each.end)) for each in spans)


def after(text):
    """Returns the state of a conversation in which a question has just listed events 11, 12 and 13."""
    listed = tuple(EventRef(event_id=key, camera="porch", start=NOW) for key in (11, 12, 13))
    return ConversationState(question=understood(text, "question"), listed=listed, focus=listed)
