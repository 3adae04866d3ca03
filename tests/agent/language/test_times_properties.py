"""What must hold of the time grammar, at any moment in any zone."""

from datetime import UTC, datetime, time, timedelta
from itertools import pairwise

from hypothesis import assume, given
from hypothesis import strategies as some

from agent.language.times import (
    TIME_WORDS,
    find_time_phrases,
    read_active,
    read_digest,
    read_past,
    read_period,
    split_time_words,
)
from agent.query.calendar import DAY, TimeError
from agent.times import Span
from tests.agent.language.strategies import clocks, moments, seeded, spellings, zones
from tests.agent.language.test_times import footage, phrases_of, site, spans

FIGURES = """0 1 2 3 12 13 24 31 99 2026 0000 999999 2pm 12am 14:30 2.30 3/4 31/2 0/0 2026-03-08 1.1.0000 2-4
3ish 4th 2999-12-31 \u0663 1.5 1h30 , _""".split()  # noqa: SIM905
POINTS = """yesterday; today; last night; friday; tuesday evening; last week; 3/4; in may; noon; 2 hours ago;
the last 3 days; recently; 11pm; 2am; tomorrow; the weekend; mondays; sunset; after hours; every day; tonight;
9; the day before; same time last week; mon to fri; 10pm-6am; the next 2 hours; this morning""".split(";")  # noqa: SIM905
JOINTS = ("{} {}", "from {} to {}", "between {} and {}", "since {} {}", "{} or {}", "before {} after {}")
DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
PERIODS = (
    *("overnight", "yesterday", "last night", "in the last 12 hours", "since 6pm", "all night", "last week"),
    *("in the last twenty five minutes", "yesterday between 9 and 5", "in the last 2 days"),
)
texts = some.one_of(
    some.lists(some.sampled_from(sorted(TIME_WORDS)) | some.sampled_from(FIGURES), max_size=7).map(" ".join),
    some.builds(str.format, some.sampled_from(JOINTS), some.sampled_from(POINTS), some.sampled_from(POINTS)),
    some.text(max_size=30),
)
sites = some.builds(site, moments, zones)


@some.composite
def weeks(draw):
    names = [day[: draw(some.sampled_from([3, 9]))] for day in DAYS]
    first, count = draw(some.integers(0, 6)), draw(some.integers(2, 6))
    run = [(first + n) % 7 for n in range(count)]
    listed = sorted(draw(some.sets(some.integers(0, 6), min_size=1, max_size=6)))
    forms = {
        "on weekdays": range(5),
        "at weekends": (5, 6),
        f"{names[first]}-{names[run[-1]]}": run,
        f"from {names[first]} to {names[run[-1]]}": run,
        f"on {' and '.join(names[day] for day in listed)}": listed,
        f"on {', '.join(f'{DAYS[day]}s' for day in listed)}": listed,
    }
    words = draw(some.sampled_from(list(forms)))
    return words, tuple(sorted(forms[words]))


def wall(moment, context):
    return moment.astimezone(context.zone).replace(tzinfo=None)


def found_in(text):
    words = split_time_words(text)
    return [words[each.start : each.stop] for each in find_time_phrases(words)]


def outcome(read, *arguments, **options):
    """Returns what a reader does, or None if it refuses in one sentence that is not about its own claim."""
    try:
        return read(*arguments, **options)
    except TimeError as error:
        reason = str(error)
    assert reason.endswith(".") and "\n" not in reason and "could not read" not in reason
    return None


@seeded(200)
@given(texts, texts, sites)
def test_any_words_give_ordered_spans_in_the_past_or_a_reason_and_so_does_a_follow_up(one, other, context):
    previous = None
    for text in (one, other):
        if reading := outcome(read_past, found_in(text), [], context, previous, is_follow_up=bool(previous)):
            previous = reading.times
            found = outcome(previous.spans, footage(context), context.now, context.calendar) or []
            assert all(span.start < span.end <= context.now for span in found)
            assert all(earlier.end < later.start for earlier, later in pairwise(found))


@seeded(150)
@given(texts, some.sampled_from(["sighting", "absence", "mute"]), sites)
def test_any_words_give_a_rule_that_has_not_expired_or_a_reason(text, kind, context):
    if reading := outcome(read_active, found_in(text), [], context, kind):
        limits = [context.now, *filter(None, (reading.starts, reading.expires))]
        assert not reading.times.periods
        assert all(earlier < later for earlier, later in pairwise(limits))


@seeded(100)
@given(texts, sites)
def test_any_words_give_a_digest_whose_period_can_be_read_or_a_reason(text, context):
    if digest := outcome(read_digest, found_in(text), context):
        assert read_period(digest.period, context).periods


@seeded(150)
@given(texts, some.integers(0, 7))
def test_an_unknown_word_is_never_claimed(text, at):
    words = split_time_words(text)
    words.insert(at := min(at, len(words)), "blorp")
    assert not any(at in each for each in find_time_phrases(words))


@seeded(150)
@given(some.data(), clocks, clocks, some.integers(2, 4), sites)
def test_two_times_on_a_date_cover_just_what_the_wall_clock_does(data, start, end, back, context):
    assume(start != end)
    day = wall(context.now, context).date() - back * DAY
    first, last = datetime.combine(day, start), datetime.combine(day + DAY * (end < start), end)
    form = data.draw(
        some.sampled_from(["between {} and {} on {}", "from {} to {} on {}", "on {2} {0} - {1}"])
    )
    found = spans(form.format(data.draw(spellings(start)), data.draw(spellings(end)), day), context)
    ends = (at.replace(tzinfo=context.zone).astimezone(UTC) for at in (first, last))
    probes = [at + timedelta(minutes=step) for at in ends for step in range(-61, 62)]
    inside = [at for at in probes if first <= wall(at, context) < last]
    assert [Span(min(inside), max(inside) + timedelta(minutes=1))] == found if inside else not found


@seeded(100)
@given(some.data(), clocks, sites)
def test_since_a_time_of_day_starts_within_the_last_day(data, at, context):
    [span] = spans(f"since {data.draw(spellings(at))}", context)
    assert span.end == context.now and context.now - span.start <= timedelta(hours=25)
    before, after = (wall(span.start + timedelta(seconds=step), context) for step in (-1, 0))
    assert any(before < datetime.combine(each.date(), at) <= after for each in (before, after))


@seeded(100)
@given(sites)
def test_days_and_their_parts_meet_without_gap_or_overlap(context):
    days = [spans(each, context)[0] for each in ("the day before yesterday", "yesterday")]
    parts = [spans(f"yesterday {each}", context)[0] for each in ("morning", "afternoon", "evening")]
    assert all(a.end == b.start for a, b in [*pairwise(days), *pairwise(parts)])
    assert (parts[0].start, parts[-1].end) == (days[1].start, days[1].end)
    first, last = (wall(at, context).date() for at in (days[1].start, days[1].end - timedelta(seconds=1)))
    assert first == last == wall(context.now, context).date() - DAY != wall(days[1].end, context).date()


@seeded(60)
@given(sites, some.integers(1, 2000), some.sampled_from(["hours", "minutes", "seconds"]))
def test_hours_are_time_elapsed(context, count, unit):
    length = timedelta(**{unit: count})
    assert spans(f"in the last {count} {unit}", context) == [Span(context.now - length, context.now)]
    rule = read_active(phrases_of(f"for the next {count} {unit}"), [], context, "sighting")
    assert rule.expires == context.now + length


@seeded(100)
@given(
    sites,
    some.integers(1, 300),
    some.sampled_from(["%Y-%m-%d", "%d %B", "%b %d", "%B %d, %Y", "%a %d %b %Y"]),
)
def test_a_date_is_that_day_however_it_is_spelt(context, back, form):
    day = wall(context.now, context).date() - back * DAY
    [span] = spans(f"on {day.strftime(form)}", context)
    assert {wall(at, context).date() for at in (span.start, span.end - timedelta(seconds=1))} == {day}


@seeded(60)
@given(sites, some.integers(0, 6), some.sampled_from([3, 9]))
def test_last_weekday_is_within_the_seven_days_before_today(context, weekday, letters):
    day = wall(spans(f"last {DAYS[weekday][:letters]}", context)[0].start, context).date()
    assert day.weekday() == weekday
    assert 1 <= (wall(context.now, context).date() - day).days <= 7


@seeded(60)
@given(sites, some.integers(4, 21))
def test_a_daily_window_keeps_to_the_wall_clock(context, hour):
    found = spans(f"between {hour:02}00 and {hour + 1}:30 last week", context)
    hours = [(wall(span.start, context).time(), wall(span.end, context).time()) for span in found]
    assert hours == [(time(hour), time(hour + 1, 30))] * 7


@seeded(200)
@given(some.data(), clocks, clocks, weeks(), sites)
def test_a_rule_has_the_hours_and_the_days_that_it_was_written_from(data, start, end, week, context):
    assume(start != end)
    form = data.draw(some.sampled_from(["between {} and {}", "from {} to {}", "{}-{}"]))
    hours = form.format(data.draw(spellings(start)), data.draw(spellings(end)))
    reading = read_active(
        phrases_of(" ".join(data.draw(some.permutations([hours, week[0]])))), [], context, "sighting"
    )
    assert (reading.times.hours, reading.times.weekdays) == ((start, end), week[1])
    assert (reading.times.also_times, reading.starts, reading.expires, reading.notes) == ((), None, None, ())


@seeded(120)
@given(some.data(), clocks, some.none() | weeks(), some.sampled_from(PERIODS), sites)
def test_a_digest_has_the_time_the_days_and_the_period_that_were_asked_for(data, at, week, period, context):
    days, weekdays = week or ("every day", ())
    parts = data.draw(
        some.permutations([f"{days} at {data.draw(spellings(at))}", f"send me a digest {period}"])
    )
    digest = read_digest(found_in(", ".join(parts)), context)
    assert (digest.at, digest.weekdays) == (at, weekdays)
    assert read_period(digest.period, context) == read_past(phrases_of(period), [], context).times
