"""Rules that format 5 stored, whose sentences may now read differently."""

import pytest

from agent.db.alert_tables import RuleRow, ScheduleRow
from agent.errors import BadInput
from camera.config import CameraRegistry
from tests.agent.live import PORCH

pytestmark = pytest.mark.only_on("sqlite")
PERSON = {"labels": ["person"]}
CHECK = {"job": "check", "every_s": 120, "held_s": 0, "cameras": ["Driveway"]}
PULLS = "ping me when a car pulls into the driveway", CHECK | {"question": "Is there a car pulls?"}
CLEANER = "tell me if anyone comes except the cleaner", PERSON


@pytest.fixture
def store(agent, site):
    """Stores a sentence and its form as the migration leaves them. Returns a function that lists it."""
    for name in ("Driveway", "Porch"):
        CameraRegistry(site.data).put(PORCH.model_copy(update={"name": name}))

    def store(text, spec):
        with agent._database.write() as session:
            session.add(
                (ScheduleRow if "job" in spec else RuleRow)(text=text, spec=spec, is_reading_checked=False)
            )
        return lambda: (agent.schedules if "job" in spec else agent.rules).all()[-1]

    return store


@pytest.mark.parametrize(
    ("text", "spec"),
    [
        PULLS,
        CLEANER,
        ("tell me if two people come", PERSON | {"condition": "Is there a two person?"}),
        ("tell me if anyone comes after 1am", PERSON | {"hours": ["01:00", "00:00"]}),
        ("people on any camera except the porch", PERSON),
        ("a 9pm digest every day", {"job": "digest", "period": "9pm"}),
    ],
)
def test_a_misread_sentence_is_flagged(agent, store, text, spec):
    assert store(text, spec)().new_reading.text == text
    assert [each.kind for each in agent.rules.problems()] == ["rule_reads_differently"]


@pytest.mark.parametrize(
    ("text", "spec"),
    [
        ("tell me about dogs", {"labels": ["dog"], "severity": "critical", "cooldown_s": 60}),
        ("person or car after dark", {"labels": ["car", "person"], "hours": ["18:00", "06:00"]}),
        ("tell me if someone is wearing red", PERSON | {"condition": "Is the person dressed in red?"}),
        ("every morning at 5 send me a digest", {"job": "digest", "at": "08:00", "weekdays": [5]}),
        (
            "truck parked in the driveway for over an hour",
            CHECK | {"question": "Is there a truck parked?", "held_s": 3600, "every_s": 600},
        ),
        ("tell me if there is a fire", CHECK | {"question": "Is there a fire?", "severity": "critical"}),
    ],
)
def test_options_rewording_and_the_built_in_rules_are_not_flagged(agent, store, text, spec):
    assert (store(text, spec)().new_reading, agent.rules.problems()) == (None, [])


def test_a_renamed_or_removed_camera_is_not_a_new_reading(agent, store):
    renamed = store("tell me if someone is on the porch", PERSON | {"cameras": ["Porch"]})
    agent.cameras.rename("Porch", "Front Door")
    assert (renamed().rule.cameras, renamed().new_reading) == (("Front Door",), None)
    removed = store("tell me if someone is in the attic", PERSON | {"cameras": ["Attic"]})()
    assert (removed.status, removed.new_reading) == ("broken", None)


def test_the_new_reading_replaces_a_check_that_never_worked(agent, store):
    saved = agent.rules.resolve_reading("schedule", store(*PULLS)().id, use_new=True)
    assert (saved.text, saved.rule.labels, saved.rule.cameras) == (PULLS[0], ("car",), ("Driveway",))
    assert (len(agent.schedules.all()), agent.rules.all()[-1].rule, agent.rules.problems()) == (
        5,
        saved.rule,
        [],
    )


def test_a_change_of_severity_leaves_the_flag_and_a_change_of_the_filter_ends_it(agent, store):
    listed = store(*CLEANER)
    agent.rules.replace("rule", listed().id, listed().rule.changed(severity="info"))
    assert (listed().text, bool(listed().new_reading)) == (CLEANER[0], True)
    agent.rules.replace("rule", listed().id, listed().rule.changed(mode="away"))
    assert (listed().text, listed().new_reading) == ("Person, while away", None)


def test_keeping_the_stored_form_ends_the_flag(agent, store):
    listed = store(*CLEANER)
    before, _ = listed(), agent.rules.problems()
    with pytest.raises(BadInput, match="edit it instead"):
        agent.rules.resolve_reading("rule", before.id, use_new=True)
    agent.rules.resolve_reading("rule", before.id, use_new=False)
    assert (listed().rule, listed().new_reading, agent.rules.problems()) == (before.rule, None, [])
