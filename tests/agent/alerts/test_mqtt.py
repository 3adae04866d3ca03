"""The bridge to Home Assistant, against a real Mosquitto on loopback."""

import json
import os
import shutil
import socket
import subprocess

import pytest
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from agent.health.report import Problem
from agent.notifications.mqtt import MqttPublisher
from camera.config import CameraRegistry
from camera.layout import Area, Layout
from camera.types import ZoneVisit
from tests.agent.fakes import jpeg
from tests.agent.live import PORCH, T0, wait_until
from tests.support.rtsp_server import free_port

MOSQUITTO = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin:/opt/homebrew/sbin")
pytestmark = [pytest.mark.skipif(MOSQUITTO is None, reason="needs mosquitto"), pytest.mark.only_on("sqlite")]


class House:
    """A broker, a client that hears everything, and the bridge."""

    def __init__(self, folder, watch):
        self.port, self.config, self.heard = free_port(), folder / "mosquitto.conf", {}
        self.config.write_text(f"listener {self.port} 127.0.0.1\nallow_anonymous true\n")
        self.bridge, self.client = (
            MqttPublisher(watch.agent._ctx, watch.agent.health.report),
            Client(CallbackAPIVersion.VERSION2),
        )
        self.client.on_connect = lambda client, *_: client.subscribe("#")
        self.client.on_message = lambda _, __, message: self.heard.update({message.topic: message.payload})
        self.client.reconnect_delay_set(1, 1)
        self.client.connect_async("127.0.0.1", self.port)
        watch.agent.destinations.set_broker(f"mqtt://127.0.0.1:{self.port}")

    def start(self):
        self.broker = subprocess.Popen([MOSQUITTO, "-c", self.config], stderr=subprocess.DEVNULL)

    def stop(self):
        self.broker.kill()
        self.broker.wait()

    def hears(self, topic, payload):
        return wait_until(
            lambda: self.bridge.publish() or self.bridge.publish_health() or self.heard.get(topic) == payload
        )


@pytest.fixture
def house(tmp_path, watch):
    made = House(tmp_path, watch)
    made.start()
    made.client.loop_start()
    try:
        with made.bridge:
            yield made
    finally:
        made.stop()
        made.client.loop_stop()


def test_discovery_occupancy_snapshot_health_and_mode(house, watch, site, agent):
    layout = Layout(zones=(Area(name="Top/Step #1", corners=((0, 0), (1, 0), (1, 1))),))
    CameraRegistry(site.data).put(PORCH.model_copy(update={"layout": layout}))
    watch.run(0, 10)
    assert house.hears("gatepost/status", b"online")
    configs = {
        c["name"]: c
        for topic, each in list(house.heard.items())
        if topic.endswith("/config")
        for c in [json.loads(each)]
    }
    zone, away = configs["Porch Top/Step #1 occupancy"]["state_topic"], configs["Away"]
    assert len({each["unique_id"] for each in configs.values()}) == len(configs) == 12
    states = ("Porch occupancy", "Porch problem", "Yard occupancy", "Yard problem")
    assert [house.heard[configs[name]["state_topic"]] for name in states] == [b"OFF", b"OFF", b"None", b"ON"]

    watch.see(0, frames=["red"], final=False, stays=(ZoneVisit("Top/Step #1", T0, T0 + 9),))
    assert house.hears(zone, b"ON") and house.hears(configs["Porch last event"]["image_topic"], jpeg("red"))
    watch.see(0)
    assert house.hears(zone, b"OFF") and house.hears(configs["Porch occupancy"]["state_topic"], b"OFF")

    for payload in ("nonsense", away["payload_on"]):
        house.client.publish(away["command_topic"], payload)
    assert house.hears(away["state_topic"], b"away") and agent.alerts.preferences().mode == "away"

    CameraRegistry(site.data).remove("Yard")
    assert house.hears("homeassistant/sensor/gatepost/camera-yard-state/config", b"")


def test_the_will_says_that_it_is_gone_and_a_new_broker_is_told_everything(house, agent):
    assert house.hears("gatepost/status", b"online")
    house.bridge._client.socket().shutdown(socket.SHUT_RDWR)
    wait_until(lambda: house.heard["gatepost/status"] == b"offline")
    house.stop()
    wait_until(
        lambda: house.bridge.publish() or "cannot be reached" in (agent.destinations.broker()[1] or "")
    )
    house.heard.clear()
    house.start()
    assert house.hears("gatepost/mode", b"home") and house.hears("gatepost/status", b"online")
    assert agent.destinations.broker()[1] is None


def test_health_is_published_and_needs_no_database(house, watch, agent, monkeypatch):
    CameraRegistry(watch.site.data).remove("Yard")
    watch.run(0, 10)
    assert house.hears("gatepost/health", b"ok") and house.hears("gatepost/problem", b"OFF")
    watch.run(10, 20, recording_error="permission denied")
    assert house.hears("gatepost/camera/porch/problem", b"ON") and house.hears("gatepost/health", b"error")
    assert json.loads(house.heard["gatepost/health/report"])["summary"] == agent.health.report().summary

    full = Problem(component="store", kind="store_unwritable", level="error", summary="The database is full")
    agent.health.set_check("database", lambda: [full], is_slow=False)
    monkeypatch.setattr(agent._ctx.database, "read", None)
    house.bridge.publish_health()
    wait_until(lambda: b"The database is full" in house.heard["gatepost/health/report"])


def test_a_camera_renamed_while_stopped_leaves_no_entities_behind(house, watch, agent):
    watch.run(0, 10)
    assert house.hears("gatepost/camera/porch/state", b"watching")
    house.bridge._connect(None)
    agent.cameras.rename("Porch", "Door")
    assert house.hears("gatepost/camera/door/state", b"watching")
    wait_until(lambda: not any(payload for topic, payload in list(house.heard.items()) if "porch" in topic))
