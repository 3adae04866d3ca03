"""Each row of questions.txt, against a count made from a plain list."""

from collections import Counter
from datetime import timedelta
from pathlib import Path

import pytest

from tests.agent.ask.week import CHICAGO, FIRST, LABELS, NOW, OUTAGE, local

LINES = Path(__file__).with_name("questions.txt").read_text().splitlines()[1:]
ROWS = [[cell.strip() for cell in line.split("|")] for line in LINES]


def spans_of(text):
    if text == "all":
        return [(FIRST, NOW)]
    if " x " not in text:
        return [
            tuple(NOW if end == "now" else local(end) for end in each.split(".."))
            for each in text.split(", ")
        ]
    hours, days = text.split(" x ")
    offsets = [timedelta(hours=int(each[:2])) for each in hours.split("-")]
    return [tuple(local(day).astimezone(CHICAGO) + each for each in offsets) for day in days.split()]


def matching(seen, spans, labels, place):
    cameras, ways = place & LABELS.keys(), place & {"in", "out"}
    return [
        each
        for each in seen
        if any(start <= each.start < end for start, end in spans)
        and each.label in (labels or [each.label])
        and each.camera in (cameras or LABELS)
        and (each.direction in ways or not ways)
        and (each.in_stockroom or "stockroom" not in place)
    ]


def counted(tracks, labels):
    ids = list(dict.fromkeys(each.event_id for each in tracks))
    return len(tracks) if labels else len(ids), ids


def busiest(tracks, labels, question):
    def key(track):
        at = track.start.astimezone(CHICAGO)
        return track.camera if "camera" in question else at.date() if "day " in question else at.hour

    counts = Counter(
        {each: counted([t for t in tracks if key(t) == each], labels)[0] for each in map(key, tracks)}
    )
    winner = min(each for each in counts if counts[each] == max(counts.values()))
    return counted([track for track in tracks if key(track) == winner], labels)


def test_the_question_list_is_long_enough_and_has_no_duplicates():
    assert len({row[0] for row in ROWS}) == len(ROWS) >= 120


@pytest.mark.parametrize(
    ("question", "intent", "windows", "labels", "place"), ROWS, ids=[row[0] for row in ROWS]
)
def test_window_count_and_cited_events(week, question, intent, windows, labels, place):
    (agent, seen), spans, labels, place = week, spans_of(windows), labels.split(), set(place.split())
    answer, tracks = agent.ask(question), matching(seen, spans, labels, place)
    assert answer.intent == intent, answer.answer
    assert [(each.start, each.end) for each in answer.windows] == [
        tuple(each.astimezone(CHICAGO) for each in span) for span in sorted(spans)
    ]
    assert (answer.window.start, answer.window.end) == (answer.windows[0].start, answer.windows[-1].end)
    has_outage = "back-yard" in (place or LABELS) and any(a <= OUTAGE.start < b for a, b in spans)
    assert [gap.camera for gap in answer.gaps if gap.reason == "offline"] == ["back-yard"] * has_outage
    expected = counted(tracks, labels)
    if intent in ("first", "last"):
        expected = 1, [tracks[0 if intent == "first" else -1].event_id]
    elif intent == "busiest":
        expected = busiest(tracks, labels, question)
    elif intent == "compare":
        first, second = (counted(matching(seen, [span], labels, place), labels) for span in spans)
        assert [each.count for each in answer.figures] == [first[0], second[0]]
        expected = first[0], first[1] + second[1]
    elif intent == "health":
        assert answer.seconds == 35 * 60 * has_outage
        expected = has_outage, []
    elif intent == "how_long":
        assert (
            answer.seconds
            == sum(8 if "stockroom" in place else (t.end - t.start).seconds for t in tracks)
            > 0
        )
    elif intent == "absent":
        expected = (
            len(expected[1]) + 1,
            expected[1],
        )  # There is a stretch before each event, and one after all.
    elif intent == "whether":
        assert answer.answer.startswith("Yes, " if tracks else "No")
    assert (answer.count, answer.event_ids) == expected


@pytest.mark.parametrize(
    ("question", "cause"),
    [
        ("delete all the footage", "takes no orders"),
        ("why did the man come", "not why"),
        ("will it rain tomorrow", "only what the cameras have seen"),
        ("what was the number plate", "number plates"),
        ("did the dog bark", "does not listen"),
        ("any cats on the porch or in the stockroom", "one at a time"),
        ("what happened after the cleaner came", "cannot tell who"),
        ("what happened in the kitchen", 'no camera or zone called "kitchen"'),
        ("anyone on the garage camera", 'called "garage". There are: back-yard'),
        ("how many people went from the porch to the shop", "cannot follow"),
        ("how many people on feb 30", "no such date"),
        ("how many people at 25:70", "no such time"),
        ("was he carrying anything", 'what "he" points to'),
        ("show me the second one", "points to"),
        ("and last week?", "earlier question"),
        ("what is the capital of france", "did not understand"),
        ("tell me a joke", "did not understand"),
        ("how many", "did not understand"),
        ("hello", "did not understand"),
        ("🐕", "did not understand"),
    ],
)
def test_an_unsupported_question_gets_a_reason_and_no_count(week, question, cause):
    answer = week[0].ask(question)
    assert cause in answer.answer
    assert answer.reading.status != "understood"
    assert answer.reading.status == "unsupported" or answer.reading.choices or "You can ask" in answer.answer
    assert (answer.count, answer.window, answer.event_ids) == (None, None, [])


@pytest.mark.parametrize(
    ("question", "words"),
    [
        ("how many cars tues between 2 and 4", 'I took "between 2 and 4" to mean 14:00 to 16:00.'),
        ("how many cars on 3/4", 'I took "3/4" to mean Wednesday 4 March.'),
        ("how many peple", 'I read "peple" as "people".'),
        ("how many people this evening", "in the future"),
        ("did the cleaner come sun night and how long did she stay", "First seen on Sun 8 Mar at"),
        ("when did the kids get home yesterday", "I cannot tell who is who"),
        ("how many times did the dog go out", "cannot tell leaving from arriving"),
        ("how many customers yesterday", "each crossing"),
        ("people after 6pm this week", "this week from 18:00 to 00:00"),
        ("did anyone steal my bike", "Not that I found."),
        ("were there more than 5000 people yesterday", "No, only "),
        ("were there at least 3 people yesterday", "Yes, "),
        ("was there a dog and a bus", "No, no buses and dogs together"),
        ("how many people except the cleaner", "I cannot tell who is who"),
        ("was there no dog", "For part of the time, yes"),
        ("is today busier than usual", "About as usual"),
        ("was the back yard down on saturday", "one outage at back-yard"),
    ],
)
def test_an_answer_says_how_it_was_reached(week, question, words):
    assert words in week[0].ask(question).answer


def test_someone_named_by_their_role_is_only_ever_possible(week):
    answer = week[0].ask("did the cleaner come yesterday")
    assert (answer.answer[:9], answer.count) == ("Possibly.", None)
    assert {each.status for each in answer.evidence} == {"possible"}


def test_an_hour_that_was_not_watched_is_not_the_quietest(week):
    answer = week[0].ask("what was the quietest hour on saturday between 2am and 4am")
    assert "was 03:00 to 04:00" in answer.answer
    assert "02:00 to 03:00" not in answer.answer.partition("\n")[0].partition(" was ")[2]
