"""Oddly named folders and cameras under a real `serve`, from the recorder to messages and downloads."""

import csv
import html
import io
import json
import re
import shutil
import subprocess
import unicodedata
import zipfile
from contextlib import contextmanager
from urllib.parse import quote, unquote

import av
import pytest
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from camera.recording.segments import read_segment, segment_paths
from tests.agent.notifications.test_mqtt import MOSQUITTO
from tests.gatepost.fakes import write_video
from tests.gatepost.odd_names import FOLDER, as_macos_writes
from tests.gatepost.server.conftest import PASSWORD
from tests.gatepost.server.waiting import until
from tests.support.rtsp_server import free_port
from tests.support.webhook_server import WebhookServer

LIVE = as_macos_writes('Zoë\'s "<b>" A/B #1? 5%: Дом 玄関 باب 🐕')
WATCHED = "मुख्य द्वार + 🐈"
DOWNLOADS = {LIVE: "Zoë s b A B 1 5 Дом 玄関 باب", WATCHED: "मुख्य द्वार"}


@pytest.fixture(autouse=True)
def data(data, monkeypatch):
    monkeypatch.setenv("GATEPOST_DATA", str(data := data.with_name(f"data {FOLDER}")))
    return data


@contextmanager
def mqtt_broker(folder):
    """Yields a broker's address, and the last payload of each topic."""
    port, config, payloads = free_port(), folder / "mosquitto.conf", {}
    config.write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\n")
    client = Client(CallbackAPIVersion.VERSION2)
    client.on_connect = lambda *_: client.subscribe("#")
    client.on_message = lambda _, __, message: payloads.update({message.topic: message.payload})
    client.connect_async("127.0.0.1", port)
    with subprocess.Popen([MOSQUITTO, "-c", config], stderr=subprocess.DEVNULL) as broker:
        client.loop_start()
        try:
            yield f"mqtt://127.0.0.1:{port}", payloads
        finally:
            broker.kill()
            client.loop_stop()


@pytest.mark.skipif(MOSQUITTO is None, reason="needs mosquitto")
def test_a_live_camera_and_a_watched_folder(serve, rtsp, run, data, tmp_path):
    (folder := tmp_path / FOLDER).mkdir()
    shutil.move(write_video(tmp_path / "new.mp4", "red"), folder / f"{FOLDER}.mp4")
    with WebhookServer() as receiver, mqtt_broker(tmp_path) as (broker, payloads):
        for command in (
            ("camera", "add", LIVE, rtsp.url("porch"), "--user", rtsp.user, "--password", PASSWORD),
            ("camera", "add", WATCHED, folder),
            *(("rule", "add", f"tell me if someone is at {name}", "--yes") for name in DOWNLOADS),
            ("notify", "add", receiver.url),
            ("notify", "mqtt", broker),
        ):
            assert run(*command).status == 0
        server = serve().ready()
        for name in DOWNLOADS:
            event = until(lambda name=name: finished_event(server, name))
            until(lambda name=name: [m for m in receiver.messages if name in m.title and m.pictures])
            until(
                lambda name=name: payloads.get(
                    entities(payloads).get(f"{name} last event", {}).get("image_topic")
                )
            )
            check_pages(server, name, event)
            check_download(server, name, event)
            answer = server.client.post("/api/ask", json={"text": f"how many people were at {name}"}).json()
            assert {each["camera"] for each in answer["evidence"]} == {name}
        assert all(re.fullmatch(r"[a-z0-9_/-]+", topic) for topic in list(payloads))
    assert read_segment(next(segment_paths(data))).camera_name == LIVE
    assert "Traceback" not in server.log.read_text()


def finished_event(server, camera):
    events = server.get("/api/events", camera=camera).json()["events"]
    return next((each for each in events if not each["ongoing"]), None)


def entities(payloads):
    configs = [json.loads(each) for topic, each in list(payloads.items()) if topic.endswith("/config")]
    return {each["name"]: each for each in configs}


def check_pages(server, name, event):
    """Each page shows the name as text, and each link that carries a camera leads somewhere."""
    links = set()
    for path in ("/", "/alerts", "/timeline", "/cameras", "/rules", f"/events/{event['id']}"):
        page = server.get(path).text
        assert name in html.unescape(page) and "<b>" not in page, path
        links |= {
            html.unescape(each) for each in re.findall(r'href="(/[^"]*(?:cameras/|camera=)[^"]*)"', page)
        }
    pages = [html.unescape(server.client.get(link).raise_for_status().text) for link in links]
    assert any(name in page for page in pages)
    assert list(csv.reader(server.get("/api/events.csv", camera=name).text.splitlines()))[1][1] == name
    if "/" not in name:  # One with a slash goes by its key.
        assert server.get(f"/api/cameras/{quote(name)}").json()["name"] == name
    with av.open(io.BytesIO(server.get(f"/api/events/{event['id']}/clip").content)) as clip:
        assert next(clip.decode(video=0))


def check_download(server, name, event):
    export = server.client.post("/api/exports", json={"ids": [event["id"]], "records": True}).json()
    assert export["name"].startswith(unicodedata.normalize("NFC", f"{DOWNLOADS[name]} 20"))
    reply = server.get(f"/api/exports/{export['id']}", name=export["name"])
    assert unquote(reply.headers["content-disposition"]).endswith(f"utf-8''{export['name']}")
    with zipfile.ZipFile(io.BytesIO(reply.content)) as archive:
        video, record = archive.namelist()
        assert (video[:-4], json.loads(archive.read(record))["camera"]) == (export["name"][:-4], name)
