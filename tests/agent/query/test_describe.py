"""A filter in the owner's words, and the check of its names."""

from datetime import UTC

import pytest

from agent.errors import BadInput
from agent.query.describe import describe_filter, without_part
from agent.query.filter import Filter
from agent.query.names import resolve_names, watching_cameras
from agent.query.question import Question
from agent.query.reading import KnownNames

DAY = {"start": "2026-03-03T00:00Z", "end": "2026-03-04T00:00Z", "whole_days": True}
CAR_AND_PERSON = {"labels": ["person", "car", "truck", "bus"]}
SAMPLES = {
    "labels": ({"labels": ["person", "dog"]}, "What: dog, person"),
    "except_labels": ({"except_labels": ["cat"]}, "What: anything that moves except cat"),
    "together": (CAR_AND_PERSON | {"together": True}, "What: person together with bus, car or truck"),
    "names": ({"names": ["our car"]}, "Who: our car"),
    "except_names": ({"except_names": ["Rex"]}, "Who: anyone except Rex"),
    "plates": ({"plates": ["AB1"]}, "Plates: AB1"),
    "except_plates": ({"except_plates": ["AB1"]}, "Plates: any except AB1"),
    "sounds": ({"sounds": ["baby_cry"]}, "Sounds: baby cry"),
    "except_sounds": ({"except_sounds": ["bark"]}, "Sounds: any except bark"),
    "actions": ({"actions": ["fall"]}, "Actions: a fall"),
    "except_actions": ({"except_actions": ["left"]}, "Actions: any except something is left"),
    "cameras": ({"cameras": ["porch"]}, "Cameras: porch"),
    "except_cameras": ({"except_cameras": ["porch"]}, "Cameras: all except porch"),
    "zones": ({"zones": ["step"]}, "Zones: step"),
    "except_zones": ({"except_zones": ["road"]}, "Zones: anywhere except road"),
    "lines": ({"lines": ["gate"]}, "Crossing: gate, either way"),
    "direction": ({"lines": ["gate"], "direction": "in"}, "Crossing: gate, inwards"),
    "periods": ({"periods": [DAY]}, "When: Tue 3 Mar 2026"),
    "except_periods": (
        {"except_periods": [{"start": "2026-03-03T14:00Z", "end": "2026-03-03T15:30Z"}]},
        "When: any time except Tue 3 Mar 2026 14:00 to 15:30",
    ),
    "hours": ({"hours": ["sunset", "06:00"]}, "Hours: sunset to 06:00, every day"),
    "weekdays": ({"weekdays": [5, 6]}, "Hours: all day, on Sat, Sun"),
    "also_times": (
        {"hours": ["22:00", "06:00"], "also_times": [{"weekdays": [6]}]},
        "Hours: 22:00 to 06:00, every day; all day, on Sun",
    ),
    "except_times": (
        {"except_times": [{"weekdays": [6]}]},
        "Hours: all day, every day, except all day, on Sun",
    ),
    "opening": ({"opening": "closed"}, "Hours: outside opening hours"),
    "mode": ({"mode": "away"}, "Mode: while away"),
    "dwell_s": ({"dwell_s": 90}, "For: at least 1 min 30 s"),
    "max_dwell_s": ({"max_dwell_s": 10}, "For: at most 10 s"),
    "min_count": ({"min_count": 2}, "At once: at least 2"),
    "max_count": ({"min_count": 2, "max_count": 2}, "At once: exactly 2"),
    "condition": ({"condition": "Is there a van?"}, "The model checks: Is there a van?"),
    "negate_condition": (
        {"condition": "Is there a hat?", "negate_condition": True},
        "The model checks: Is there a hat? (The answer must be no.)",
    ),
}
KNOWN = KnownNames(("Porch", "Yard"), {"Step": ("Porch",)}, {"Gate": ("Yard",)})


@pytest.mark.parametrize("field", Filter.model_fields)
def test_every_field_is_described_by_a_part_that_can_be_removed(field):
    fields, line = SAMPLES[field]
    [part] = describe_filter(form := Filter(**fields), UTC)
    assert (str(part), field in part.fields, without_part(form, part)) == (line, True, Filter())


def test_a_rule_always_says_what_where_and_when():
    night = Filter(labels=["person"], hours=["23:00", "06:00"], mode="away")
    assert [
        [str(part) for part in describe_filter(form, UTC, as_rule=True)] for form in (Filter(), night)
    ] == [
        ["What: anything that moves", "Cameras: all", "Active: all day, every day"],
        ["What: person", "Cameras: all", "Active: 23:00 to 06:00, every day, while away"],
    ]


def test_names_take_the_spelling_of_the_site():
    form = resolve_names(Question(cameras=[" porch"], zones=["step"], versus={"lines": ["GATE"]}), KNOWN)
    assert (form.cameras, form.zones, form.versus.lines) == (("Porch",), ("Step",), ("Gate",))
    assert (watching_cameras(form.versus, KNOWN), watching_cameras(Filter(), KNOWN)) == (
        ("Yard",),
        KNOWN.cameras,
    )


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"except_cameras": ["shed"]}, "no camera is named shed; there are: Porch, Yard"),
        ({"except_zones": ["road"]}, "no zone is named road; there are: Step"),
        ({"lines": ["Step"]}, "no line is named Step"),
        ({"cameras": ["yard"], "zones": ["step"]}, "the zone Step is on Porch, which is not chosen"),
        ({"except_cameras": ["porch", "yard"]}, "every camera is excepted"),
        ({"zones": ["step"], "except_zones": ["Step"]}, "every chosen zone is also excepted"),
    ],
)
def test_a_name_that_cannot_match_is_refused(fields, error):
    with pytest.raises(BadInput, match=error):
        resolve_names(Filter(**fields), KNOWN)
