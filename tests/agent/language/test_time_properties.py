"""What must hold of the time parser and the question parser, at any moment in any zone."""

from datetime import UTC, datetime, time, timedelta
from itertools import pairwise

from hypothesis import assume, given
from hypothesis import strategies as some

from agent.language.entities import KnownNames, ParseContext
from agent.language.query import ConversationState, Intent, Query, Unanswerable
from agent.language.query_parser import parse_question
from agent.language.time_filter import DAY, DAY_PARTS, LOOSE_DAY_PARTS, MONTHS, WEEKDAYS, TimeParseError
from agent.times import Span
from tests.agent.language.strategies import clocks, moments, retyped, seeded, spellings, zones
from tests.agent.language.test_time_parser import spans

VOCABULARY = [
    *WEEKDAYS, *MONTHS, *DAY_PARTS, *LOOSE_DAY_PARTS,
    *"""last this next past since before after between and to from until around at on in the ago week
    weekend month year days hours min nights today yesterday tonight overnight noon midnight half quarter
    every each a few 0 1 2 3 12 13 24 31 99 2026 0000 999999 2pm 12am 14:30 2.30 3/4 31/2 0/0 2026-03-08
    1.1.0000 2-4 3ish 4th vs than how many cars was there he it second one event who what camera porch
    down still sat sun twenty five thirty oclock recently outside 2999-12-31 ٣ 1.5""".split(),  # noqa: SIM905
]  # fmt: skip
POINTS = [
    *("yesterday", "today", "last night", "friday", "tuesday evening", "last week", "3/4", "in may", "noon"),
    *("2 hours ago", "the last 3 days", "recently", "9", "11pm", "2am", "tomorrow", "the weekend", "mondays"),
]
JOINTS = ("{} {}", "from {} to {}", "between {} and {}", "since {} {}", "{} or {}", "before {} after {}")
phrases = some.one_of(
    some.lists(some.sampled_from(VOCABULARY), min_size=1, max_size=7).map(" ".join),
    some.builds(str.format, some.sampled_from(JOINTS), some.sampled_from(POINTS), some.sampled_from(POINTS)),
)
QUESTIONS = {
    "how many {}": Intent.COUNT,
    "were there any {}": Intent.WHETHER,
    "show me the {}": Intent.LIST,
    "when did you last see {}": Intent.LAST,
}
THINGS = {"people": {"person"}, "dogs": {"dog"}, "cars or trucks": {"car", "truck"}}
NAMES = KnownNames(("porch", "Back Door", "(.*"))


def wall(moment, zone):
    return moment.astimezone(zone).replace(tzinfo=None)


@seeded(200)
@given(phrases, phrases, moments, zones)
def test_any_words_give_ordered_spans_in_the_past_or_a_reason_and_so_does_a_follow_up(one, other, now, zone):
    setting, memory = ParseContext(NAMES, now, zone), None
    for text in (f"any cars {one}", f"and {other}"):
        query = parse_question(text, setting, memory)
        if isinstance(query, Unanswerable):
            assert query.reason.endswith(".")
            continue
        memory = ConversationState(query)
        try:
            found = query.when.spans(Span(now - 30 * DAY, now), now, zone)
        except TimeParseError as error:
            assert "two years" in str(error)
            continue
        assert all(span.start < span.end <= now for span in found)
        assert all(earlier.end < later.start for earlier, later in pairwise(found))


@seeded(120)
@given(some.text(max_size=60), moments, zones)
def test_any_text_is_parsed_or_declined(text, now, zone):
    assert isinstance(parse_question(text, ParseContext(NAMES, now, zone)), Query | Unanswerable)


@seeded(100)
@given(some.data(), phrases, moments, zones)
def test_case_and_spacing_change_nothing(data, phrase, now, zone):
    text, setting = f"how many cars at the back door {phrase}", ParseContext(NAMES, now, zone)
    assert parse_question(data.draw(retyped(text)), setting) == parse_question(text, setting)


@seeded(120)
@given(some.data(), some.sampled_from(sorted(QUESTIONS)), some.sampled_from(sorted(THINGS)), moments, zones)
def test_a_question_means_its_parts_in_either_order(data, form, things, now, zone):
    camera = data.draw(some.sampled_from(NAMES.cameras[:2]))
    days = ("yesterday", "on monday", "last night", "in the last 3 hours", "last week", "since friday")
    when = data.draw(some.sampled_from(days))
    parts = data.draw(some.permutations([f"at the {camera}", when]))
    query = parse_question(" ".join([form.format(things), *parts]), ParseContext(NAMES, now, zone))
    assert (query.intent, query.subject.labels, query.subject.description, query.where.cameras) == (
        QUESTIONS[form],
        THINGS[things],
        "",
        (camera,),
    )
    assert query.when.spans(None, now, zone) == spans(when, now, zone)


@seeded(200)
@given(some.data(), clocks, clocks, some.integers(2, 4), moments, zones)
def test_two_times_on_a_date_cover_just_what_the_wall_clock_does(data, start, end, back, now, zone):
    assume(start != end)
    day = wall(now, zone).date() - back * DAY
    first, last = datetime.combine(day, start), datetime.combine(day + DAY * (end < start), end)
    form = data.draw(
        some.sampled_from(["between {} and {} on {}", "from {} to {} on {}", "on {2} {0} - {1}"])
    )
    found = spans(form.format(data.draw(spellings(start)), data.draw(spellings(end)), day), now, zone)
    ends = (at.replace(tzinfo=zone).astimezone(UTC) for at in (first, last))
    probes = [at + timedelta(minutes=step) for at in ends for step in range(-61, 62)]
    inside = [at for at in probes if first <= wall(at, zone) < last]
    assert [Span(min(inside), max(inside) + timedelta(minutes=1))] == found if inside else not found


@seeded(100)
@given(some.data(), clocks, moments, zones)
def test_since_a_time_of_day_starts_within_the_last_day(data, at, now, zone):
    [span] = spans(f"since {data.draw(spellings(at))}", now, zone)
    assert span.end == now and now - span.start <= timedelta(hours=25)
    before, after = (wall(span.start + timedelta(seconds=step), zone) for step in (-1, 0))
    assert any(before < datetime.combine(each.date(), at) <= after for each in (before, after))


@seeded(100)
@given(moments, zones)
def test_days_and_their_parts_meet_without_gap_or_overlap(now, zone):
    days = [spans(each, now, zone)[0] for each in ("the day before yesterday", "yesterday")]
    parts = [spans(f"yesterday {each}", now, zone)[0] for each in ("morning", "afternoon", "evening")]
    assert all(a.end == b.start for a, b in [*pairwise(days), *pairwise(parts)])
    assert (parts[0].start, parts[-1].end) == (days[1].start, days[1].end)
    first, last = (wall(at, zone).date() for at in (days[1].start, days[1].end - timedelta(seconds=1)))
    assert first == last == wall(now, zone).date() - DAY != wall(days[1].end, zone).date()


@seeded(100)
@given(moments, zones, some.integers(1, 2000), some.sampled_from(["hours", "minutes", "seconds"]))
def test_hours_are_time_elapsed(now, zone, count, unit):
    assert spans(f"in the last {count} {unit}", now, zone) == [Span(now - timedelta(**{unit: count}), now)]


@seeded(120)
@given(
    moments,
    zones,
    some.integers(1, 300),
    some.sampled_from(["%Y-%m-%d", "%d %B", "%b %d", "%B %d, %Y", "%a %d %b %Y"]),
)
def test_a_date_is_that_day_however_it_is_spelt(now, zone, back, form):
    day = wall(now, zone).date() - back * DAY
    [span] = spans(f"on {day.strftime(form)}", now, zone)
    assert {wall(at, zone).date() for at in (span.start, span.end - timedelta(seconds=1))} == {day}


@seeded(100)
@given(moments, zones, some.sampled_from(sorted(WEEKDAYS)))
def test_last_weekday_is_within_the_seven_days_before_today(now, zone, name):
    day = wall(spans(f"last {name}", now, zone)[0].start, zone).date()
    assert day.weekday() == WEEKDAYS[name]
    assert 1 <= (wall(now, zone).date() - day).days <= 7


@seeded(100)
@given(moments, zones, some.integers(4, 21))
def test_a_daily_window_keeps_to_the_wall_clock(now, zone, hour):
    found = spans(f"between {hour:02}00 and {hour + 1}:30 last week", now, zone)
    assert [(wall(s.start, zone).time(), wall(s.end, zone).time()) for s in found] == [
        (time(hour), time(hour + 1, 30))
    ] * 7
