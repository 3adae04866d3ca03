"""Each page in a real browser. tests/gatepost/server/test_first_run.py goes through a whole `serve`."""

import random
import zipfile

import pytest
from playwright.sync_api import expect

from agent.query.filter import Filter
from agent.query.rule import Rule, Schedule
from camera.layout import Layout
from tests.agent.live import LEFT_HALF, sql
from tests.gatepost.fakes import write_video
from tests.support.chromium import click_at, flaws, launched, play_a_little, watched_page
from tests.support.waiting import wait_until
from tests.web.conftest import CAMERA, HEALTHY_STATUS, MARKUP, PASSWORD

PAGES = (
    *(
        "/",
        "/alerts",
        "/?q=green",
        "/events/1",
        "/live",
        "/timeline",
        "/ask",
        "/digests",
        "/more",
        "/welcome",
        "/settings",
    ),
    *("/rules", "/rules/new?text=tell me if someone comes"),
    *("/cameras", "/notifications", "/users", "/account", "/system"),
)


@pytest.fixture(scope="module")
def browser(program):
    with launched(program("chromium")) as browser:
        yield browser


@pytest.fixture
def page(browser, dashboard, agent, events):
    agent.users.add("owner", PASSWORD, "admin")
    with watched_page(browser, dashboard.url) as page:
        page.request.post("/api/login", data={"name": "owner", "password": PASSWORD})
        yield page
        assert page.problems == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def row(page, name):
    return page.get_by_role("group", name=name, exact=True)


def add_condition(page, name, menu="Add a condition"):
    page.get_by_label(menu).select_option(label=name)


def ask(page, question):
    page.get_by_label("Your question").fill(question)
    with page.expect_response("**/ask?c=*"):  # The list of conversations is refreshed after the answer.
        press(page, "Ask")


def save(page, noun="rule"):
    press(page, f"Save {noun}")
    page.wait_for_url("**/rules#*")


@pytest.mark.parametrize(("width", "scheme"), [(390, "dark"), (1440, "light")])
def test_every_page_shows_markup_as_text_fits_and_passes_axe(page, agent, camera, width, scheme):
    hostile = MARKUP + "w" * 45
    sql(agent._ctx.media, f"UPDATE events SET description = '{hostile}'")
    agent.users.add(hostile, PASSWORD, "viewer"), agent.tokens.create_api_token(hostile, "viewer")
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    found = []
    agent.rules.add(Rule(cameras=[CAMERA], condition=hostile))
    for address in (*PAGES, f"/cameras/{camera.key}", f"/?q={MARKUP}", f"/rules/new?text={MARKUP}", "/phone"):
        page.goto(address)
        expect(page.locator(".working")).to_have_count(0)
        expect(page.locator("b, img[src=x]")).to_have_count(0)
        found += flaws(page)
    assert found == []
    page.goto("/events/1")
    expect(page.locator("h1")).to_contain_text(CAMERA)
    expect(page.locator("#description")).to_contain_text(hostile)
    page.goto("/ask")
    page.get_by_label("Your question").fill("what happened today?")
    press(page, "Ask")
    expect(page.locator(".answer .card").first).to_contain_text(hostile)
    assert flaws(page) == []
    press(page, "Change"), add_condition(page.locator("#selection"), "Except these cameras")
    expect(page.locator("b, img[src=x]")).to_have_count(0)
    assert flaws(page) == []


def test_the_settings_form_saves_only_what_changed_and_shows_a_refusal(page, tmp_path):
    page.goto("/settings")
    page.get_by_label("Days to keep events").fill("45")
    page.get_by_label("Storage limit").fill("500")
    press(page, "Save settings")
    expect(page.get_by_role("alert").filter(has_text="give a unit")).to_be_visible()
    page.problems.clear()  # Chromium logs the 400.
    page.get_by_label("Storage limit").fill("500GB")
    page.get_by_label("CPU kernels").select_option("off")
    press(page, "Save settings")
    expect(page.locator("#setting-kernels")).to_contain_text("applies once Gatepost is restarted")
    expect(page.get_by_label("Storage limit")).to_have_value("500GB")
    saved = (tmp_path / "data" / "settings.conf").read_text()
    assert saved == "keep_event_days = 45\nmax_storage = 500GB\nkernels = off\n"


def test_a_day_is_reviewed_by_keyboard(page, agent, events):
    page.goto("/")
    page.keyboard.type("ja")
    wait_until(lambda: agent.alerts.all(state="acknowledged"))
    expect(page.get_by_text("Acknowledged: 1 alert.")).to_be_visible()

    page.locator(f"#event-{events[2].id} a.open").focus()
    page.keyboard.type("xjxp")
    expect(page.locator(".card[data-protected]")).to_have_count(2)
    # A live update can show that before the action has ended and cleared the selection.
    expect(page.locator("#bulk")).to_be_hidden()
    expect(page.locator("#bulk [aria-busy]")).to_have_count(0)
    page.locator(f"#event-{events[0].id} a.open").focus()
    page.keyboard.press("Delete")
    page.get_by_role("dialog").get_by_role("button", name="Delete").press("Enter")
    expect(page.locator(".card")).to_have_count(2)

    with page.expect_download() as started:
        page.keyboard.type("*e")
    assert sum(name.endswith(".mp4") for name in zipfile.ZipFile(started.value.path()).namelist()) == 2
    page.locator(f"#event-{events[2].id} a.open").press("Enter")
    lead_in_s = (events[2].start - events[2].clip.start).total_seconds()
    page.wait_for_url("**/events/*")
    assert play_a_little(page.locator(".stage video")) == pytest.approx(lead_in_s, abs=0.3)


def test_new_events_come_without_losing_the_selection_or_what_was_typed(page, agent, events, tmp_path):
    with page.expect_response("**/api/updates"):
        page.goto("/")
    page.locator(f"#event-{events[0].id} .pick input").check()
    page.get_by_role("searchbox").fill("half a wo")
    agent.analyze(write_video(tmp_path / "later.mp4", "red"), camera="yard")
    expect(page.locator(".card")).to_have_count(4)
    expect(page.locator("#num-picked")).to_have_text("1 selected")
    expect(page.get_by_role("searchbox")).to_have_value("half a wo")
    expect(page.get_by_role("searchbox")).to_be_focused()


def test_a_card_plays_under_the_pointer_and_a_match_from_its_moment(page, agent, events):
    page.goto("/")
    page.get_by_role("searchbox").fill("green")
    page.keyboard.press("Enter")
    page.wait_for_url("**q=green*")  # And for its scripts, which would miss an earlier pointer.
    # Once a clip has looped, what it has played no longer shows where it began.
    page.evaluate("document.addEventListener('loadedmetadata', e => (e.target.loop = false), true)")
    page.locator("#results a.open").first.hover()
    offset_s = (agent.search("green").results[0].at - events[1].clip.start).total_seconds()
    assert play_a_little(page.locator(".peek video")) == pytest.approx(offset_s, abs=0.3)
    page.locator("#results a.open").first.click()
    page.wait_for_url("**/events/*")
    assert play_a_little(page.locator(".stage video")) == pytest.approx(offset_s, abs=0.3)


def test_an_event_shows_its_box_and_similar_events_and_takes_a_question(page, events):
    page.goto(f"/events/{events[0].id}")
    is_drawn = "c => c.getContext('2d').getImageData(0, 0, c.width, c.height).data.some(Boolean)"
    wait_until(lambda: page.locator(".stage canvas").evaluate(is_drawn))
    expect(page.locator("#why")).to_contain_text("Why it alerted")
    expect(page.locator("[id^=similar] .card")).to_have_count(2)
    page.get_by_label("Your question").fill("Is the person wearing red?")
    press(page, "Ask")
    expect(page.locator(".answer .lead")).to_contain_text("Yes")


def test_a_filter_waits_for_enter_while_keys_step_through_it(page):
    page.goto("/")
    page.get_by_label("What was seen").focus()
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    page.wait_for_url("**label=car*")
    expect(page.get_by_text("No event fits")).to_be_visible()


def test_more_filters_are_kept_in_the_address_and_back_undoes_each_choice(page, events):
    page.goto("/")
    page.get_by_label("Camera", exact=True).select_option(CAMERA)
    page.wait_for_url("**camera=*b*")
    press(page, "More filters")
    page.get_by_label("Add a condition").select_option(label="Number at once")
    page.get_by_label("At least this many at once").fill("2")
    page.get_by_role("dialog").get_by_role("button", name="Apply").click()
    expect(page.get_by_text("No event fits")).to_be_visible()
    expect(page.get_by_label("Camera", exact=True)).to_have_value(CAMERA)
    page.get_by_role("link", name="Remove: At once: at least 2").click()
    expect(page.locator(".card")).to_have_count(len(events))
    for _ in range(3):
        page.go_back()
    expect(page.get_by_label("Camera", exact=True)).to_have_value("")


def test_a_missing_clip_shows_a_message(page, agent, events):
    agent.clip_path(events[0].id).unlink()
    page.goto(f"/events/{events[0].id}")
    expect(page.locator(".stage").get_by_role("alert")).to_contain_text("missing")
    page.problems.clear()


def test_live_falls_back_to_pictures_and_follows_health(page, agent, events, system, camera, monkeypatch):
    status = [HEALTHY_STATUS.model_copy(update={"name": CAMERA})]
    monkeypatch.setattr("agent.cameras.service.camera_status", lambda _: status)
    system.pictures[CAMERA] = agent.snapshot_path(events[0].id).read_bytes()
    page.goto("/live")
    expect(page.locator(".stage img")).to_have_js_property("naturalWidth", 160)
    status[0] = status[0].model_copy(update={"state": "offline", "online": False, "faults": ["no route"]})
    expect(page.locator(".card")).to_contain_text("No route.")
    expect(page.locator(".stage img")).to_have_count(0)


def test_lines_and_masks_are_drawn_typed_and_dragged(page, agent, camera):
    page.goto(f"/cameras/{camera.key}")
    expect(page.locator(".board img")).to_have_js_property("naturalWidth", 160)
    board = page.locator(".board svg")
    press(page, "Add a line")
    click_at(board, (0.5, 0.1), (0.5, 0.9))
    box = board.bounding_box()
    board.locator("circle").first.drag_to(
        board, target_position={"x": box["width"] / 4, "y": box["height"] / 2}
    )
    press(page, "Add a privacy mask")
    page.get_by_label("Points").last.fill("0,0 30,0 30,30")
    page.keyboard.press("Enter")
    expect(page.get_by_text("It applies from now on.")).to_be_visible()
    layout = agent.cameras.get(camera.key).layout
    assert (*layout.lines[0].start, *layout.lines[0].end) == pytest.approx((0.25, 0.5, 0.5, 0.9), abs=0.01)
    assert layout.privacy[0].corners == ((0, 0), (0.3, 0), (0.3, 0.3))

    page.get_by_label("Keep").select_option("events")
    press(page, "Save settings")
    wait_until(lambda: agent.cameras.config(camera.key).record == "events")
    assert agent.cameras.config(camera.key).password == "hunter2"


def test_a_drawing_from_an_older_tab_keeps_the_newer_mask(page, agent, camera):
    page.goto(f"/cameras/{camera.key}")
    press(page, "Add a zone")
    page.get_by_label("Points").fill("60,0 90,0 90,30")
    agent.cameras.set_layout(camera.key, LEFT_HALF)
    press(page, "Save the drawing")
    expect(page.locator("#editor .problem")).to_contain_text("Privacy mask “garden” was added.")
    assert agent.cameras.config(camera.key).layout == LEFT_HALF
    press(page, "Save the drawing")
    expect(page.get_by_text("It applies from now on.")).to_be_visible()
    layout = agent.cameras.config(camera.key).layout
    assert (layout.privacy, [zone.name for zone in layout.zones]) == (LEFT_HALF.privacy, ["Zone 1"])

    page.locator(".shape", has_text="Privacy mask").get_by_role("button", name="Remove").click()
    with page.expect_response("**/layout"):
        press(page, "Save the drawing")
    assert agent.cameras.config(camera.key).layout == Layout(zones=layout.zones)
    assert ["412" in text for text, _ in page.problems] == [True]
    page.problems.clear()


def test_a_refused_form_keeps_what_was_typed_even_after_a_refresh(page, agent):
    agent.alerts.update_preferences(quiet_hours=("22:00", "06:00"))
    page.goto("/notifications")
    page.get_by_label("From").fill("21:00")
    agent.alerts.update_preferences(quiet_hours=("23:00", "07:30"))
    press(page, "Away")
    expect(page.get_by_label("To", exact=True)).to_have_value("07:30")
    press(page, "Save hours")
    expect(page.get_by_text("Stored now: From: 23:00; To: 07:30.")).to_be_visible()
    assert [str(at) for at in agent.alerts.preferences().quiet_hours] == ["23:00:00", "07:30:00"]
    with page.expect_response("**/api/preferences"):
        press(page, "Save hours")
    assert [str(at) for at in agent.alerts.preferences().quiet_hours] == ["21:00:00", "07:30:00"]
    page.problems.clear()


def test_a_camera_is_merged_and_renamed_from_the_pages(page, agent, camera):
    agent.cameras.remove(CAMERA)
    agent.cameras.pair_phone("Hall")
    page.goto("/cameras")
    page.get_by_text("Removed cameras (1)").click(), page.get_by_text("Rename or merge").click()
    page.get_by_label("New name").fill("hall"), press(page, "Rename")
    expect(page.get_by_text("There is already a camera named Hall.")).to_be_visible()
    page.get_by_label("Merge into").select_option("Hall"), press(page, "Merge")
    page.get_by_role("dialog").get_by_role("button", name="Merge").click()
    expect(page.locator("#removed")).to_have_count(0)
    page.get_by_role("link", name="Hall").click()
    page.get_by_label("New name").fill("Front door"), press(page, "Rename")
    expect(page.locator("#camera-list")).to_contain_text("Front door")
    assert {event.camera for event in agent.events()} == {"Front door"}
    page.problems.clear()


def test_the_forms_of_settings_store_what_was_entered(page, agent, system):
    page.goto("/notifications")
    page.get_by_label("From").fill("22:00"), page.get_by_label("To", exact=True).fill("06:30")
    press(page, "Save hours"), press(page, "2 hours"), press(page, "Away")
    expect(page.get_by_role("button", name="Away")).to_have_attribute("aria-pressed", "true")
    chosen = agent.alerts.preferences()
    assert ([str(at) for at in chosen.quiet_hours], chosen.snoozed_until.hour) == (
        ["22:00:00", "06:30:00"],
        14,
    )

    page.goto("/users")
    page.get_by_label("What it is for").fill("Home Assistant")
    press(page, "Create token")
    expect(page.get_by_role("dialog")).to_be_visible()
    assert agent.tokens.authenticate(page.get_by_label("The token is shown").input_value()).role == "viewer"

    page.goto("/system")
    page.get_by_label("For describing").select_option("maker/big")
    page.get_by_role("button", name="Use").first.click()
    expect(page.get_by_text("Chosen.")).to_be_visible()
    assert system.chosen == {False: "maker/big"}


def test_the_first_run_shows_a_download_finds_a_camera_and_takes_a_file(page, agent, tmp_path):
    page.goto("/welcome")
    expect(page.locator("#downloads")).to_contain_text("100 MB of 500 MB")
    press(page, "Find"), page.get_by_role("button", name="<b>Gate</b>").click()
    expect(page.get_by_label("Address", exact=True)).to_have_value("onvif://127.0.0.1:9")
    with agent.uploads.importing():
        page.locator("[type=file]").set_input_files(write_video(tmp_path / "shed é.mp4", "blue", "red"))
        page.get_by_role("link", name="2 events").click()
    expect(page.locator(".card")).to_have_count(2)


def test_a_memory_card_is_uploaded_and_a_guessed_time_is_marked(page, agent, tmp_path):
    card = tmp_path / "Shed"
    for name, colour in (("06-07-2025/081530", "red"), ("06-27-2025/081530", "green"), ("IMG_0001", "blue")):
        (card / name).parent.mkdir(parents=True, exist_ok=True)
        write_video(card / f"{name}.mp4", colour, seconds=1)
    (card / "thumbnail.jpg").write_bytes(b"picture")
    page.goto("/cameras")
    with agent.uploads.importing():
        with page.expect_file_chooser() as chooser:
            press(page, "Choose a folder or a memory card")
        chooser.value.set_files(card)
        wait_until(lambda: [upload.state for upload in agent.uploads.all()] == ["done"] * 3)
    undated, _, first = agent.uploads.all()
    assert (first.camera, f"{agent.event(first.event_ids[0]).start:%F %R}") == ("Shed", "2025-06-07 08:15")
    for url in ("/cameras", f"/events/{undated.event_ids[0]}"):
        page.goto(url)
        expect(page.get_by_text("a guess from the file's modification time")).to_be_visible()


def test_a_revoked_session_is_sent_to_the_login_and_back(page, agent):
    page.goto("/live")
    agent.tokens.revoke("session", agent.tokens.all("session")[0].id)
    page.get_by_label("Name").fill("owner"), page.get_by_label("Password").fill(PASSWORD)
    assert flaws(page) == []
    press(page, "Log in")
    expect(page.locator("h1")).to_have_text("Live")


def test_chromium_can_install_the_dashboard_as_an_app(page):
    page.goto("/")
    page.evaluate("navigator.serviceWorker.ready.then(() => null)")
    errors = page.context.new_cdp_session(page).send("Page.getInstallabilityErrors")["installabilityErrors"]
    assert {each["errorId"] for each in errors} <= {"in-incognito"}


EVERY_FIELD = {
    "labels": ["dog", "person"],
    "except_labels": ["cat"],
    "together": True,
    "names": ["our car"],
    "except_names": ["Sam's van"],
    "plates": ["AB12"],
    "except_plates": ["CD34"],
    "sounds": ["bark"],
    "except_sounds": ["siren"],
    "actions": ["fall"],
    "except_actions": ["left"],
    "cameras": [CAMERA, "gone"],
    "except_cameras": ["shed"],
    "zones": ["path"],
    "except_zones": ["road"],
    "lines": ["gate"],
    "direction": "out",
    "periods": [{"start": "2026-03-08T03:30-05:00", "whole_days": True}, {"end": "2026-01-01T00:00Z"}],
    "except_periods": [{"start": "2026-11-01T00:30-05:00", "end": "2026-11-01T02:00-06:00"}],
    "hours": ["sunset", "06:30"],
    "weekdays": [0, 4],
    "also_times": [{"weekdays": [5]}, {"hours": ["21:00:30", "sunrise"]}],
    "except_times": [{"hours": ["00:00", "00:00"], "weekdays": [6]}],
    "opening": "closed",
    "mode": "away",
    "dwell_s": 90.5,
    "max_dwell_s": 7200,
    "min_count": 2,
    "max_count": 5,
    "condition": MARKUP,
    "negate_condition": True,
}
# A control gives back what it was given until it changes. With `isRetyped`, only what it shows is read.
ROUND_TRIP = """async ([filters, isRetyped]) => {
    const { FilterForm } = await import("/static/js/filter_form.js");
    const form = new FilterForm(document.querySelector("#selection [data-filter]"));
    const remember = WeakMap.prototype.set;
    if (isRetyped) WeakMap.prototype.set = function () { return this; };
    const found = filters.map((filter) => (form.fill(filter), form.read()));
    WeakMap.prototype.set = remember;
    return found;
}"""


def test_the_filter_form_gives_back_any_filter(page):
    assert set(EVERY_FIELD) == set(Filter.model_fields)
    rng, needs = random.Random(1), {"direction": "lines", "negate_condition": "condition"}
    picked = [[*EVERY_FIELD], [], *(rng.sample([*EVERY_FIELD], rng.randrange(12)) for _ in range(40))]
    shown = [
        Filter(**{k: EVERY_FIELD[k] for key in keys for k in (key, needs.get(key, key))}) for keys in picked
    ]
    finer_than_shown = [
        Filter(weekdays=range(7), also_times=[{}], cameras=["z", CAMERA], max_dwell_s=0),
        Filter(periods=[{"start": "2026-11-01T01:30:15.123456-06:00"}], hours=["01:02:03.5", "sunset"]),
    ]
    page.goto("/ask")

    def round_trip(filters, is_retyped):
        sent = [each.model_dump(mode="json") for each in filters]
        return [Filter(**each) for each in page.evaluate(ROUND_TRIP, [sent, is_retyped])]

    assert round_trip(shown + finer_than_shown, False) == shown + finer_than_shown
    retyped = round_trip(shown, True)
    assert [each.changed(hours=None, weekdays=(), also_times=each.weekly_times) for each in retyped] == [
        each.changed(hours=None, weekdays=(), also_times=each.weekly_times) for each in shown
    ]


def test_a_rule_is_saved_as_its_fields_stand_and_can_be_changed(page, agent):
    page.goto("/rules")
    sentence = page.get_by_label("Say what you want")
    sentence.fill("tell me if someone comes"), press(page, "Check")
    expect(page.locator("#trial .card")).to_have_count(3)
    page.get_by_role("combobox", name="Severity").select_option("Critical")
    page.get_by_role("spinbutton", name="Cooldown").fill("10")
    expect(page.locator("#trial .card")).to_have_count(0)
    press(page, "Try it on past events")
    expect(page.locator("#trial .card")).to_have_count(3)

    before = agent.rules.all()
    sentence.fill("tell me if a car comes"), press(page, "Save rule")
    expect(page.locator("#editor .problem")).to_contain_text("You changed the sentence.")
    assert agent.rules.all() == before
    press(page, "undo the change"), save(page)
    saved = agent.rules.all()[-1]
    assert saved.rule == Rule(labels=["person"], severity="critical", cooldown_s=600)

    page.get_by_role("link", name=f"Change {saved.text}").click()
    for day in ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"):
        page.get_by_role("checkbox", name=day).uncheck()
    press(page, "Save rule")
    expect(page.locator("#editor .problem")).to_have_text("Choose at least one day.")
    page.get_by_role("checkbox", name="Sat").check()
    page.get_by_role("combobox", name="Start", exact=True).select_option("From sunset")
    expect(page.locator("#summary")).to_contain_text("sunset to 06:00, on Sat")
    save(page)
    assert [(each.id, each.rule) for each in agent.rules.all()[len(before) :]] == [
        (saved.id, saved.rule.changed(hours=["sunset", "06:00"], weekdays=[5]))
    ]


def test_every_kind_of_rule_is_built_with_fields_alone(page, agent, camera):
    def start(kind):
        page.goto("/rules/new")
        page.get_by_role("radio", name=kind).check()

    def build_mute():
        start("Mute")
        row(page, "What").locator("summary").click(), page.get_by_role("checkbox", name="Cats").check()

    rules, schedules = len(agent.rules.all()), len(agent.schedules.all())
    start("Something is seen"), add_condition(page, "Number at once")
    page.get_by_label("At least this many at once").fill("3"), save(page)
    start("Nothing is seen"), page.get_by_role("spinbutton", name="Not seen for").fill("90"), save(page)
    start("A camera stops"), page.get_by_role("spinbutton", name="Shortest length").fill("7"), save(page)
    build_mute(), save(page)
    start("A scene changes"), page.get_by_label("A yes or no question").fill("Is the gate open?")
    save(page, "schedule")
    start("Digest"), page.get_by_label("At", exact=True).fill("21:15"), save(page, "schedule")
    build_mute()
    expect(page.locator("#summary")).to_contain_text("already exists")
    press(page, "Save rule")
    expect(page.locator("#editor .problem")).to_contain_text("Nothing was added")
    assert [each.rule for each in agent.rules.all()[rules:]] == [
        Rule(min_count=3),
        Rule(trigger="absence", absent_s=5400),
        Rule(trigger="camera", dwell_s=420),
        Rule(trigger="mute", labels=["cat"]),
    ]
    assert [each.schedule for each in agent.schedules.all()[schedules:]] == [
        Schedule(job="check", condition="Is the gate open?", every_s=120),
        Schedule(job="digest", at="21:15"),
    ]


def test_a_conversation_lasts_and_its_reading_can_be_changed(page):
    page.goto("/ask")
    ask(page, "how many people came yesterday?")
    expect(page.locator(".answer .card")).to_have_count(1)
    page.locator(".answer a.open").first.click()
    page.wait_for_url("**/events/*"), page.go_back()
    page.get_by_role("button", name="Remove: When").click()
    expect(page.locator(".answer").last.locator(".card")).to_have_count(3)
    page.locator(".answer").last.get_by_role("button", name="Change: What").click()
    what = row(page, "What")
    what.get_by_label("People").uncheck(), what.get_by_label("Dogs").check(), press(page, "Ask again")
    expect(page.locator(".answer .lead").nth(2)).to_contain_text("dog")

    page.goto("/ask")
    expect(page.locator(".turn")).to_have_count(3)
    page.get_by_role("link", name="New conversation").click()
    expect(page.locator(".turn")).to_have_count(0)
    page.get_by_role("link", name="how many people came yesterday?").click()
    page.get_by_role("button", name="Delete the conversation").click()
    page.get_by_role("dialog").get_by_role("button", name="Remove").click()
    expect(page.locator(".turn")).to_have_count(0)
    expect(page.locator("#earlier li")).to_have_count(0)


def test_a_choice_and_a_proposed_rule_are_answered_with_buttons(page, agent):
    page.goto("/ask")
    ask(page, "any blorp people yesterday?")
    expect(page.locator(".answer")).not_to_contain_text("Reply with a number")
    press(page, 'Leave out "blorp"')
    expect(page.locator(".answer .lead").nth(1)).to_contain_text("Yes, one person")
    expect(page.locator(".choice")).to_have_count(0)

    ask(page, "tell me if a cat comes")
    expect(page.get_by_role("button", name="Save it", exact=True)).to_be_visible()
    expect(page.locator(".answer").last).not_to_contain_text('Say "yes"')
    page.reload(), press(page, "Save it")
    expect(page.locator(".answer .lead").nth(3)).to_contain_text("Saved as rule")
    assert agent.rules.all()[-1].rule.labels == ("cat",)
