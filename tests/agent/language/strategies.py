"""What the property tests draw from: awkward moments and zones, and the ways of typing one thing."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from hypothesis import HealthCheck, settings
from hypothesis import strategies as some

# Changes at midnight, of half an hour, and in the south; and offsets that are no whole hour.
ZONES = "America/Chicago Europe/London America/Havana America/Santiago Australia/Lord_Howe Asia/Kathmandu UTC"
CHANGES = ("2026-03-08", "2026-03-29", "2026-04-05", "2026-09-06", "2026-10-04", "2026-10-25", "2026-11-01")
zones = some.sampled_from([ZoneInfo(name) for name in ZONES.split()])
moments = some.one_of(
    some.integers(1_600_000_000, 2_000_000_000).map(lambda seconds: datetime.fromtimestamp(seconds, UTC)),
    some.builds(
        lambda day, minutes: datetime.fromisoformat(f"{day}T00:00Z") + timedelta(minutes=minutes),
        some.sampled_from(CHANGES),
        some.integers(-1440, 3 * 1440),
    ),
)
clocks = some.times().map(lambda at: at.replace(second=0, microsecond=0, fold=0))


def seeded(examples):
    """The same examples at every run."""
    return settings(
        max_examples=examples,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=[HealthCheck.too_slow],
    )


def spellings(at):
    """The ways to write a time of day that make am or pm clear."""
    hour, half = (at.hour - 1) % 12 + 1, "pm" if at.hour >= 12 else "am"
    forms = [f"{hour}:{at:%M}{half}", f"{hour}.{at:%M} {half[0]}.m.", f"{at:%H%M}"]
    forms += [f"{at:%H:%M}", f"{at:%Hh%M}"] * (not 10 <= at.hour <= 12)
    forms += [f"{hour}{half}", f"{hour} {half}"] * (not at.minute)
    return some.sampled_from(forms)


@some.composite
def retyped(draw, text):
    """The same words, in other cases and with other spaces between them."""
    case = draw(some.sampled_from([str.upper, str.title, str.lower]))
    space = draw(some.sampled_from([" ", "  ", "\t", " \n", "\N{NO-BREAK SPACE}"]))
    return space + case(text).replace(" ", space) + space
