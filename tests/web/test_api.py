"""The JSON API, as a program uses it."""

import csv
import io
import json
import re
import zipfile
from pathlib import Path

import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from camera.layout import Area, Layout
from tests.agent.fakes import jpeg
from tests.gatepost.fakes import write_video
from tests.support.webhook_server import WebhookServer
from tests.web.conftest import CAMERA, ROUTES
from web.api.events import escape_formulas


def test_cursors_give_each_event_once_while_others_come_and_go(admin, events):
    first = admin.get("/api/events?limit=2").json()
    admin.post("/api/events/delete", json={"ids": [first["events"][-1]["id"]]})
    second = admin.get("/api/events", params={"limit": 2, "cursor": first["next_cursor"]}).json()
    assert [each["id"] for each in first["events"] + second["events"]] == [e.id for e in reversed(events)]
    assert second["next_cursor"] is None


def test_a_time_with_no_offset_is_in_the_sites_zone(admin, events):
    found = admin.get("/api/events", params={"end": "2026-03-03T00:00", "camera": CAMERA}).json()["events"]
    assert [each["id"] for each in found] == [events[0].id]


def test_media_comes_in_ranges_and_is_checked_again_before_reuse(admin, agent, events):
    clip, url = agent.clip_path(events[0].id), f"/api/events/{events[0].id}/clip"
    part = admin.get(url, headers={"Range": "bytes=10-19"})
    assert (part.status_code, part.content) == (206, clip.read_bytes()[10:20])
    assert part.headers["cache-control"] == "private, no-cache"
    assert admin.get(url, headers={"If-None-Match": part.headers["etag"]}).status_code == 304
    assert admin.get(url, headers={"Range": "bytes=99999999-"}).status_code == 416
    clip.unlink()
    assert admin.get(url).status_code == 404


def test_protecting_is_all_or_nothing_and_stops_a_deletion(admin, events):
    red, green, _ = (event.id for event in events)
    assert admin.post("/api/events/protect", json={"ids": [green, 99]}).status_code == 404
    admin.post("/api/events/protect", json={"ids": [red]})
    answer = admin.post("/api/events/delete", json={"ids": [red, green]}).json()
    assert (answer["deleted"], answer["kept"]) == ([green], {str(red): "it is protected"})


def test_a_viewer_exports_several_events_as_one_file(viewer, events):
    parcel = viewer.post("/api/exports", json={"ids": [event.id for event in events]}).json()
    answer = viewer.get(f"/api/exports/{parcel['id']}", params={"name": 'a"\r\nX-Planted: 1'})
    assert "x-planted" not in answer.headers
    assert sum(name.endswith(".mp4") for name in zipfile.ZipFile(io.BytesIO(answer.content)).namelist()) == 3
    assert viewer.get("/api/exports/..%2Fgatepost.db").status_code == 404


def test_the_csv_has_every_page_and_no_formula(admin, agent, tmp_path, monkeypatch):
    monkeypatch.setattr("web.api.events.MAX_ITEMS", 2)
    agent.analyze(write_video(tmp_path / "a.mp4", "red", "green", "blue"), camera='=1+1,"é"')
    rows = list(csv.DictReader(io.StringIO(admin.get("/api/events.csv").content.decode("utf-8-sig"))))
    assert [row["camera"] for row in rows] == ['\'=1+1,"é"'] * 3


@pytest.mark.parametrize(
    ("text", "written"),
    [(" +1", "' +1"), ("a;@b", "a;'@b"), ("\t-1", "\t'-1"), ("\uff1d1", "'\uff1d1"), ("a-b", "a-b")],
)
def test_what_a_spreadsheet_would_run_is_quoted(text, written):
    assert escape_formulas(text) == written


def test_the_update_feed_reports_new_changed_and_deleted_items(admin, agent, tmp_path, monkeypatch):
    monkeypatch.setattr("web.api.events.POLL_INTERVAL_S", 0.02)
    with admin.stream("GET", "/api/updates") as feed:
        lines = feed.iter_lines()
        assert next(lines) == "event: ready"
        [event] = agent.analyze(write_video(tmp_path / "a.mp4", "red")).events
        assert any("red coat" in line for line in lines)
        agent.browsing.delete([event.id])
        assert any(line == f'data: {{"kind": "event", "id": {event.id}}}' for line in lines)


def test_an_answer_streams_its_window_first(viewer, events):
    lines = viewer.post("/api/ask/stream", json={"text": "how many people came yesterday?"}).text.splitlines()
    first, *_, last = map(json.loads, lines)
    assert (first["step"]["window"], last["answer"]["count"]) == (last["answer"]["window"], 1)


def test_conversations_are_per_caller_and_a_viewer_cannot_save_a_rule(agent, admin, viewer):
    def say(client, text):
        return client.post("/api/ask", json={"text": text, "conversation": "same"}).json()

    before = len(agent.rules.all())
    assert say(admin, "tell me if a dog comes")["intent"] == "propose"
    say(viewer, "yes"), say(viewer, "tell me if a cat comes"), say(viewer, "yes")
    assert len(agent.rules.all()) == before
    say(admin, "yes")
    assert "dog" in agent.rules.all()[before].text


def test_a_masked_camera_gives_no_video_and_a_new_mask_ends_it(admin, agent, camera):
    url, corners = f"/api/cameras/{camera.key}/video", ((0, 0), (1, 0), (1, 1))
    with admin.stream("GET", url) as video:
        agent.cameras.set_layout(camera.key, Layout(privacy=(Area(name="window", corners=corners),)))
        assert sum(1 for _ in zip(range(200), video.iter_bytes(), strict=False)) < 200
    assert admin.get(url).status_code == 409


def test_a_phone_sends_only_valid_jpegs_and_only_while_paired(admin, new_client, system):
    def pair():
        return new_client(
            admin.post("/api/cameras/pair", json={"name": "hall", "again": True}).json()["token"]
        )

    def send(phone, picture):
        return phone.post("/api/phone/pictures", content=picture).status_code

    Image.new("L", (8200, 8)).save(wide := io.BytesIO(), "JPEG")
    first, good = pair(), jpeg("red")
    assert [send(first, each) for each in (good, good[:-9], b"", wide.getvalue())] == [200, 400, 400, 400]
    assert admin.post("/api/cameras/pair", json={"name": "Hall"}).status_code == 400
    second = pair()
    assert (send(first, good), send(second, good)) == (401, 200)
    admin.delete("/api/cameras/hall")
    assert (send(second, good), len(system.pushed_frames)) == (401, 2)


def test_an_upload_that_waits_can_be_cancelled(admin, tmp_path):
    url = f"/api/uploads/{admin.post('/api/uploads?name=../a.mp4', content=b'video').json()['id']}"
    assert [path.read_bytes() for path in (tmp_path / "data/uploads").glob("*/*.mp4")] == [b"video"]
    assert [admin.delete(url).status_code for _ in range(2)] == [200, 404]
    assert list((tmp_path / "data/uploads").iterdir()) == []


def test_a_test_notification_reports_its_result(admin):
    with WebhookServer() as receiver:
        admin.post("/api/notifications", json={"url": receiver.url})
        assert admin.post("/api/notifications/test", json={}).json()["results"][0]["ok"]
        receiver.is_down = True
        assert admin.post("/api/notifications/test", json={}).json()["results"][0]["error"]
    assert len(receiver.messages) == 1


def test_prometheus_reads_the_metrics_even_with_the_engine_down(viewer, system, camera):
    def samples():
        families = text_string_to_metric_families(viewer.get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    assert samples()["gatepost_expert_hits_total", "maker/small"] == 900
    system.is_engine_up = False
    assert samples()["gatepost_camera_online", CAMERA] == 0


def test_the_description_and_the_manual_have_every_route(viewer):
    document = viewer.get("/openapi.json").json()
    listed = {f"{method.upper()} {path}" for path, methods in document["paths"].items() for method in methods}
    assert listed == {route for route in ROUTES if " /api/" in route}
    named = set(re.findall(r"#/components/schemas/([\w-]+)", json.dumps(document)))
    assert named <= document["components"]["schemas"].keys()
    manual = (Path(__file__).parents[2] / "docs/reference/api.md").read_text()
    assert [path for path in document["paths"] if re.sub(r"\{\w+}", "ID", path[4:]) + "`" not in manual] == []


def test_the_api_lists_renames_and_removes_an_imported_camera(admin, events):
    (listed,) = admin.get("/api/cameras").json()["stored"]
    assert (listed["name"], listed["events"], listed["removed"]) == (CAMERA, 3, False)
    assert admin.post(f"/api/cameras/{listed['key']}/rename", json={"name": " "}).status_code == 400
    renamed = admin.post(f"/api/cameras/{listed['key']}/rename", json={"name": "Door"}).json()
    assert "is now named Door" in admin.delete(f"/api/cameras/{listed['key']}").json()["error"]
    assert admin.delete(f"/api/cameras/{renamed['key']}").is_success
    assert [(each["name"], each["removed"]) for each in admin.get("/api/cameras").json()["stored"]] == [
        ("Door", True)
    ]


def test_a_form_can_be_asked_and_only_its_asker_can_read_or_delete_the_conversation(admin, viewer, events):
    asked = viewer.post("/api/ask", json={"question": {"intent": "count"}, "conversation": "a/b"}).json()
    assert (asked["reading"]["source"], asked["count"]) == ("form", len(events))
    assert [each["id"] for each in viewer.get("/api/conversations").json()["conversations"]] == ["a/b"]
    assert viewer.get("/api/conversations/a/b").json()["turns"][0]["answer"] == asked
    evidence = f"/api/turns/{asked['turn']}/evidence"
    assert viewer.get(evidence, params={"limit": 1}).json()["next_offset"] == 1
    assert admin.get("/api/conversations").json() == {"conversations": []}
    refused = admin.get(evidence), admin.get("/api/conversations/a/b"), admin.delete("/api/conversations/a/b")
    assert [each.status_code for each in refused] == [404] * 3
    assert viewer.delete("/api/conversations/a/b").status_code == 200
    for body in ({}, {"text": "who came", "question": {}}, {"question": {"colour": "red"}}):
        assert viewer.post("/api/ask", json=body).status_code in (400, 422)
