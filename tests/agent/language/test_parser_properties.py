"""What must hold of the parser for any sentence, at any moment in any zone."""

from collections import defaultdict
from itertools import pairwise

from hypothesis import assume, given
from hypothesis import strategies as some

from agent.errors import BadInput
from agent.language.lexicon import load_lexicon
from agent.language.parser import parse
from agent.language.search import parse_search
from agent.language.times import read_period
from agent.query.calendar import TimeError
from agent.query.reading import KnownNames, summarise
from agent.query.rule import Rule, Schedule
from tests.agent.language.sites import NAMES, SITE, after, site, understood
from tests.agent.language.strategies import clocks, moments, retyped, seeded, spellings, zones
from tests.agent.language.test_questions import QUESTIONS
from tests.agent.language.test_rules import RULES
from tests.agent.language.test_times import footage, spans
from tests.agent.language.test_times_properties import FIGURES, PERIODS, POINTS, weeks

UNKNOWN_WORDS = (
    *("blorp", "xqzt", "flurbish", "zq9", "snorfed", "ъыь"),  # Nonsense
    *("banana", "democracy", "sideways", "gladly", "juggling", "violin", "seldom", "former"),  # English
    *("Priya", "priya", "Oleg", "Sarah", "sarah", "Tom", "tom", "Carl", "Dave's", "Mohammed"),  # Names
)
LEADS = ("tell me if", "alert me when", "let me know whenever", "please notify us if")
SUBJECTS = {"someone": ("person",), "a dog": ("dog",), "a car or a truck": ("car", "truck"), "anything": ()}
PLACES = {
    "appears": {},
    "is on the porch": {"cameras": ("porch",)},
    "shows up in the back yard": {"cameras": ("Backyard",)},
    "is in the stockroom": {"cameras": ("shop",), "zones": ("stockroom",)},
    "comes in through the entrance": {"cameras": ("shop",), "lines": ("entrance",), "direction": "in"},
}
MANNERS = {
    "while we're away": {"mode": "away"},
    "when I'm home": {"mode": "home"},
    "urgently": {"severity": "critical"},
    "quietly": {"severity": "info"},
}
UNITS_S = {" seconds": 1, "s": 1, " sec": 1, " minutes": 60, " min": 60, "m": 60, " hours": 3600, "h": 3600}
ASKING = {
    "how many {}": "count",
    "were there any {}": "whether",
    "show me the {}": "list",
    "when did you last see {}": "last",
}
THINGS = {"people": ("person",), "dogs": ("dog",), "cars or trucks": ("car", "truck")}
PAST = ("yesterday", "on monday", "last night", "in the last 3 hours", "last week", "since friday")
EARLIER = ("show me people", "cars today vs yesterday", "is the gate open", "is the system ok", "busiest day")


def vocabulary():
    """Draws each meaning equally often, so that the many nouns do not crowd out the grammar."""
    by_meaning = defaultdict(list)
    for words, entry in load_lexicon().phrases.items():
        by_meaning[entry.tag, entry.value].append(" ".join(words))
    return some.sampled_from(list(by_meaning.values())).flatmap(some.sampled_from)


sites = some.builds(site, some.just(NAMES), moments, zones)
examples = some.sampled_from(
    [*((text, "question") for text in QUESTIONS), *((text, "rule") for text in RULES)]
)
pieces = some.one_of(
    some.deferred(vocabulary),
    some.sampled_from([*NAMES, *NAMES.destinations, *FIGURES, *POINTS, '"odd look"', "event 12", '"']),
    some.sampled_from(["for 5 minutes", "more than 3", "every 10 minutes", "once an hour", "the second one"]),
    some.sampled_from(sorted({word for text in (*QUESTIONS, *RULES) for word in text.split()})),
)
texts = some.one_of(
    some.lists(pieces, min_size=1, max_size=8).map(" ".join),
    some.builds(
        lambda example, more: " ".join([example[0], *more]), examples, some.lists(pieces, max_size=3)
    ),
    some.text(max_size=60),
)
camera_names = (some.text(max_size=12) | pieces).map(str.strip).filter(bool)
states = some.none() | some.sampled_from(EARLIER).map(after)
expectations = some.sampled_from(["question", "rule", "either"])


@some.composite
def lengths(draw, least_s, most_s):
    unit = draw(some.sampled_from([unit for unit, size in UNITS_S.items() if size <= most_s]))
    count = draw(some.integers(-(-least_s // UNITS_S[unit]), min(most_s // UNITS_S[unit], 999)))
    return f"{count}{unit}", count * UNITS_S[unit]


@some.composite
def hours(draw):
    start, end = draw(clocks), draw(clocks)
    assume(start != end)
    form = draw(some.sampled_from(["between {} and {}", "from {} to {}", "{}-{}"]))
    return form.format(draw(spellings(start)), draw(spellings(end))), {"hours": (start, end)}


days = weeks().map(lambda week: (week[0], {"weekdays": week[1]}))


@some.composite
def rules(draw):
    """Draws a sentence, and the rule that it was written from."""
    subject, place = draw(some.sampled_from(list(SUBJECTS))), draw(some.sampled_from(list(PLACES)))
    options = (
        hours(),
        days,
        some.sampled_from(list(MANNERS.items())),
        lengths(1, 240).map(lambda length: (f"for more than {length[0]}", {"dwell_s": length[1]})),
        lengths(1, 86_400).map(lambda length: (f"at most once every {length[0]}", {"cooldown_s": length[1]})),
    )
    clauses = draw(some.permutations([draw(each) for each in options if draw(some.booleans())]))
    text = " ".join([draw(some.sampled_from(LEADS)), subject, place, *(words for words, _ in clauses)])
    fields = {name: value for _, meaning in clauses for name, value in meaning.items()}
    return text, Rule(labels=SUBJECTS[subject], **PLACES[place], **fields)


@seeded(200)
@given(some.data(), examples, some.sampled_from(UNKNOWN_WORDS))
def test_an_unknown_word_never_silently_changes_a_reading(data, example, word):
    text, expect = example
    words = text.split()
    at = data.draw(some.integers(0, len(words)))
    assume(" ".join(words[:at]).count('"') % 2 == 0)  # Any word can be part of a quoted look.
    longer = " ".join([*words[:at], word, *words[at:]])
    parsed = parse(longer, SITE, expect)
    is_noted = any(word.lower().replace("'", "") in note for note in parsed.notes)
    assert parsed.status != "understood" or is_noted or parsed.form == parse(text, SITE, expect).form, longer


@seeded(150)
@given(texts, expectations, states, sites)
def test_any_text_gives_a_form_that_can_be_stored_and_run_or_a_one_line_reason(text, expect, state, context):
    parsed = parse(text, context, expect, state)
    assert summarise(parsed, context).status == parsed.status
    if parsed.status != "understood":
        assert parsed.message and "\n" not in parsed.message
        assert all(parse(each.text, context, expect, state).status == "understood" for each in parsed.choices)
        return
    form = parsed.form
    assert type(form).model_validate_json(form.model_dump_json()) == form
    assert expect == "either" or isinstance(form, Rule | Schedule) == (expect == "rule")
    assert "0x" not in form.condition or "0x" in text  # The parser's placeholders stay inside it.
    if isinstance(form, Schedule) and form.job == "digest":
        assert read_period(form.period, context).periods
    try:
        found = form.spans(footage(context), context.now, context.calendar)
    except TimeError as error:
        assert "two years" in str(error)
        return
    assert all(span.start < span.end <= context.now for span in found)
    assert all(earlier.end < later.start for earlier, later in pairwise(found))


@seeded(150)
@given(texts, sites)
def test_any_search_keeps_some_words_or_gives_a_reason(text, context):
    try:
        _, words = parse_search(text, context)
    except BadInput as error:
        assert str(error)
    else:
        assert words or not text


@seeded(60)
@given(some.lists(camera_names, max_size=3, unique=True), texts)
def test_any_camera_names_leave_the_parser_working(cameras, text):
    parsed = parse(" ".join([text, *cameras[:1]]), site(KnownNames(tuple(cameras))))
    assert (
        parsed.message
        if parsed.status != "understood"
        else set(parsed.form.cameras) <= set(map(str.strip, cameras))
    )


@seeded(100)
@given(some.data(), examples)
def test_case_and_spacing_change_nothing(data, example):
    text, expect = example
    assume('"' not in text)
    assert understood(data.draw(retyped(text)), expect) == understood(text, expect)


@seeded(100)
@given(some.data(), some.sampled_from(list(ASKING)), some.sampled_from(list(THINGS)), sites)
def test_a_question_means_its_parts_in_any_order(data, asking, things, context):
    camera, when = data.draw(some.sampled_from(NAMES.cameras)), data.draw(some.sampled_from(PAST))
    parts = data.draw(some.permutations([asking.format(things), f"at the {camera}", when]))
    form = understood(" ".join(parts), context=context)
    assert (form.intent, form.labels, form.cameras) == (ASKING[asking], THINGS[things], (camera,))
    assert not form.condition
    assert form.spans(footage(context), context.now, context.calendar) == spans(when, context)


@seeded(150)
@given(rules(), sites)
def test_a_sentence_gives_the_rule_that_it_was_written_from(written, context):
    assert understood(written[0], "rule", context=context) == written[1]


@seeded(80)
@given(some.data(), clocks, some.none() | weeks(), some.sampled_from(PERIODS), sites)
def test_a_digest_has_the_time_the_days_and_the_period_that_were_asked_for(data, at, week, period, context):
    words, weekdays = week or ("every day", ())
    parts = [f"{words} at {data.draw(spellings(at))}", f"send me what happened {period}"]
    made = understood(" ".join(data.draw(some.permutations(parts))), "rule", context=context)
    assert (made.job, made.at, made.weekdays) == ("digest", at, weekdays)
    assert spans(made.period, context) == spans(period, context)


@seeded(80)
@given(lengths(60, 86_400), some.lists(hours(), max_size=1), some.lists(days, max_size=1), sites)
def test_a_periodic_check_has_its_interval_its_hours_and_its_days(every, daily, weekly, context):
    text = f"every {every[0]} {' '.join(words for words, _ in daily + weekly)}: is the gate closed?"
    fields = {name: value for _, meaning in daily + weekly for name, value in meaning.items()}
    assert understood(text, "rule", context=context) == Schedule(
        job="check", every_s=every[1], cameras=("gate",), question="Is the gate closed?", **fields
    )
