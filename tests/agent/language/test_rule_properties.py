"""What must hold of the rule parser and of schedules, at any moment in any zone."""

from datetime import UTC, datetime, time, timedelta

from hypothesis import assume, given
from hypothesis import strategies as some

from agent.errors import BadInput
from agent.language.entities import KnownNames, ParseContext
from agent.language.rule import Rule, RuleProposal, Schedule, is_within
from agent.language.rule_parser import parse_rule
from agent.language.time_filter import DAY
from tests.agent.language.strategies import clocks, moments, retyped, seeded, spellings, zones
from tests.agent.language.test_time_parser import spans
from tests.agent.language.test_time_properties import VOCABULARY

NAMES = KnownNames(("porch", "Back Gate", "shop"), {"stockroom": ("shop",)}, {"entrance": ("shop",)})
LEADS = ("tell me if", "alert me when", "let me know whenever", "please notify us if")
SUBJECTS = {"someone": ("person",), "a dog": ("dog",), "a car or a truck": ("car", "truck"), "anything": ()}
PLACES = {
    "appears": {},
    "is on the porch": {"cameras": ("porch",)},
    "shows up at the back gate": {"cameras": ("Back Gate",)},
    "is in the stockroom": {"cameras": ("shop",), "zones": ("stockroom",)},
    "comes in through the entrance": {"cameras": ("shop",), "lines": ("entrance",), "direction": "in"},
}
MANNERS = {
    "while we're away": {"mode": "away"},
    "when I'm home": {"mode": "home"},
    "urgently": {"severity": "critical"},
    "quietly": {"severity": "info"},
}
DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
UNITS_S = {" seconds": 1, "s": 1, " sec": 1, " minutes": 60, " min": 60, "m": 60, " hours": 3600, "h": 3600}
PERIODS = (
    *("overnight", "yesterday", "last night", "today", "this week", "in the last 12 hours", "since 6pm"),
    *("in the last twenty five minutes", "all night", "yesterday between 9 and 5", "in the last 2 days"),
)
RULE_WORDS = """tell me if someone dog is on the porch stockroom entrance for more than over at most once
every hourly minutes s 0 5 999999 1.5 send digest summary camera offline gate open except or
weekdays daily weekly away urgently falls down leaves cooldown outside check""".split()  # noqa: SIM905
sentences = some.builds(
    lambda opening, words: " ".join([opening, *words]),
    some.sampled_from(["", "tell me if someone comes", "send me a digest", "is the porch clear every"]),
    some.lists(some.sampled_from(RULE_WORDS) | some.sampled_from(VOCABULARY), max_size=6),
)
sites = some.builds(ParseContext, some.just(NAMES), moments, zones)


@some.composite
def lengths(draw, least_s, most_s):
    unit = draw(some.sampled_from([unit for unit, size in UNITS_S.items() if size <= most_s]))
    count = draw(some.integers(-(-least_s // UNITS_S[unit]), min(most_s // UNITS_S[unit], 999)))
    return f"{count}{unit}", count * UNITS_S[unit]


@some.composite
def weeks(draw):
    names = [day[: draw(some.sampled_from([3, 9]))] for day in DAYS]
    first, count = draw(some.integers(0, 6)), draw(some.integers(2, 6))
    run, listed = [(first + n) % 7 for n in range(count)], draw(some.sets(some.integers(0, 6), min_size=1))
    forms = {
        "on weekdays": range(5),
        "at weekends": (5, 6),
        f"{names[first]}-{names[run[-1]]}": run,
        f"from {names[first]} to {names[run[-1]]}": run,
        f"on {' and '.join(names[day] for day in sorted(listed))}": listed,
        f"on {', '.join(f'{DAYS[day]}s' for day in sorted(listed))}": listed,
    }
    words = draw(some.sampled_from(list(forms)))
    return words, {"weekdays": tuple(sorted(forms[words]))}


@some.composite
def hours(draw):
    start, end = draw(clocks), draw(clocks)
    assume(start != end)
    form = draw(some.sampled_from(["between {} and {}", "from {} to {}", "{}-{}", "outside {} to {}"]))
    words = form.format(draw(spellings(start)), draw(spellings(end)))
    return words, {"hours": (end, start) if "outside" in form else (start, end)}


@some.composite
def rules(draw):
    """A sentence, and the rule that it was written from."""
    subject, place = draw(some.sampled_from(list(SUBJECTS))), draw(some.sampled_from(list(PLACES)))
    options = (
        hours(),
        weeks(),
        some.sampled_from(list(MANNERS.items())),
        lengths(1, 240).map(lambda length: (f"for more than {length[0]}", {"dwell_s": length[1]})),
        lengths(1, 86_400).map(lambda length: (f"at most once every {length[0]}", {"cooldown_s": length[1]})),
    )
    clauses = draw(some.permutations([draw(each) for each in options if draw(some.booleans())]))
    text = " ".join([draw(some.sampled_from(LEADS)), subject, place, *(words for words, _ in clauses)])
    fields = {name: value for _, meaning in clauses for name, value in meaning.items()}
    return text, Rule(labels=SUBJECTS[subject], **PLACES[place], **fields)


def outcome(text, context):
    try:
        return parse_rule(text, context).model_copy(update={"text": ""})
    except BadInput as error:
        return str(error)


@seeded(200)
@given(rules(), sites)
def test_a_sentence_gives_the_rule_that_it_was_written_from(written, context):
    proposal = parse_rule(written[0], context)
    assert (proposal.rule, proposal.not_understood) == (written[1], [])


@seeded(120)
@given(some.data(), clocks, some.none() | weeks(), some.sampled_from(PERIODS), sites)
def test_a_digest_has_the_time_the_days_and_the_period_that_were_asked_for(data, at, week, period, context):
    days, fields = week or ("every day", {"weekdays": ()})
    parts = [f"{days} at {data.draw(spellings(at))}", f"send me what happened {period}"]
    proposal = parse_rule(" ".join(data.draw(some.permutations(parts))), context)
    made = proposal.schedule
    assert (made.job, made.at, made.weekdays, proposal.not_understood) == (
        "digest",
        at,
        fields["weekdays"],
        [],
    )
    assert spans(made.period, context.now, context.zone) == spans(period, context.now, context.zone)


@seeded(100)
@given(lengths(60, 86_400), some.lists(hours(), max_size=1), some.lists(weeks(), max_size=1), sites)
def test_a_periodic_check_has_its_interval_its_hours_and_its_days(every, daily, weekly, context):
    text = f"every {every[0]} {' '.join(words for words, _ in daily + weekly)}: is the back gate shut?"
    fields = {name: value for _, meaning in daily + weekly for name, value in meaning.items()}
    assert parse_rule(text, context).schedule == Schedule(
        job="check", every_s=every[1], cameras=("Back Gate",), question="Is the back gate shut?", **fields
    )


@seeded(200)
@given(sentences | some.text(max_size=60), sites)
def test_any_text_gives_one_line_or_a_proposal_that_can_be_stored_and_run(text, context):
    made = outcome(text, context)
    if isinstance(made, str):
        assert made and "\n" not in made
        return
    assert RuleProposal.model_validate_json(made.model_dump_json()) == made
    assert not {"PLACE", "NAME"} & set(" ".join(made.understood + made.not_understood).split())
    if made.schedule and made.schedule.job == "digest":
        assert spans(made.schedule.period, context.now, context.zone) is not None


@seeded(80)
@given(some.data(), sentences | rules().map(lambda written: written[0]), sites)
def test_case_and_spacing_change_nothing(data, text, context):
    assert outcome(data.draw(retyped(text)), context) == outcome(text, context)


@seeded(120)
@given(clocks, some.sets(some.integers(0, 6)), moments, zones)
def test_a_schedule_runs_once_on_each_of_its_days_when_the_clock_reaches_its_time(at, weekdays, now, zone):
    schedule, moment, days = Schedule(job="digest", at=at, weekdays=tuple(weekdays)), now - 2 * DAY, []
    for _ in range(5):
        run = schedule.next_after(moment, zone)
        before, after = ((run - timedelta(seconds=s)).astimezone(zone).replace(tzinfo=None) for s in (1, 0))
        [day] = {t.date() for t in (before, after) if before < datetime.combine(t.date(), at) <= after}
        assert moment < run <= moment + timedelta(days=7, hours=1)
        moment, days = run, [*days, day]
    between = (days[0] + n * DAY for n in range((days[-1] - days[0]).days + 1))
    assert days == [day for day in between if day.weekday() in (weekdays or range(7))]


@seeded(120)
@given(clocks, clocks, some.sets(some.integers(0, 6), min_size=1), moments)
def test_hours_belong_to_the_day_on_which_they_begin(start, end, weekdays, now):
    days = [day for day in (now.date() - DAY, now.date()) if day.weekday() in weekdays]
    spells = [
        (datetime.combine(day, start, UTC), datetime.combine(day + DAY * (end <= start), end, UTC))
        for day in days
    ]
    assert is_within(now, (start, end), tuple(weekdays)) == any(a <= now < b for a, b in spells)
    assert is_within(now, (time(0), time(0)))
