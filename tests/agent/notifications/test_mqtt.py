"""The MQTT publisher, against a real Mosquitto on loopback."""

import json
import os
import shutil
import socket
import subprocess

import pytest
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from agent.errors import StoreError
from agent.health.report import Problem
from agent.notifications.mqtt import MqttPublisher
from camera.config import CameraRegistry
from camera.layout import Area, Layout
from camera.types import ZoneVisit
from tests.agent.fakes import jpeg
from tests.agent.live import PORCH, T0, sql
from tests.support.rtsp_server import free_port
from tests.support.waiting import wait_until

MOSQUITTO = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin:/opt/homebrew/sbin")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(MOSQUITTO is None, reason="needs mosquitto"),
    pytest.mark.only_on("sqlite"),
]


class MqttRig:
    """A broker, a client that subscribes to everything, and the publisher."""

    def __init__(self, folder, rig):
        self.port, self.config, self.received = free_port(), folder / "mosquitto.conf", {}
        self.config.write_text(f"listener {self.port} 127.0.0.1\nallow_anonymous true\n")
        self.publisher, self.client = (
            MqttPublisher(rig.agent._ctx, rig.agent.health.report),
            Client(CallbackAPIVersion.VERSION2),
        )
        self.client.on_connect = lambda client, *_: client.subscribe("#")
        self.client.on_message = lambda _, __, message: self.received.update({message.topic: message.payload})
        self.client.reconnect_delay_set(1, 1)
        self.client.connect_async("127.0.0.1", self.port)
        rig.agent.destinations.set_broker(f"mqtt://127.0.0.1:{self.port}")

    def start(self):
        self.broker = subprocess.Popen([MOSQUITTO, "-c", self.config], stderr=subprocess.DEVNULL)

    def stop(self):
        self.broker.kill()
        self.broker.wait()

    def receives(self, topic, payload):
        return wait_until(
            lambda: (
                self.publisher.publish()
                or self.publisher.publish_health()
                or self.received.get(topic) == payload
            )
        )


@pytest.fixture
def mqtt(tmp_path, rig):
    made = MqttRig(tmp_path, rig)
    made.start()
    made.client.loop_start()
    try:
        yield made
    finally:
        made.publisher.close()
        made.stop()
        made.client.loop_stop()


def test_discovery_occupancy_snapshot_health_and_mode(mqtt, rig, site, agent):
    layout = Layout(zones=(Area(name="Top/Step #1", corners=((0, 0), (1, 0), (1, 1))),))
    CameraRegistry(site.data).put(PORCH.model_copy(update={"layout": layout}))
    rig.run(0, 10)
    assert mqtt.receives("gatepost/status", b"online")
    configs = {
        c["name"]: c
        for topic, each in list(mqtt.received.items())
        if topic.endswith("/config")
        for c in [json.loads(each)]
    }
    zone, away = configs["Porch Top/Step #1 occupancy"]["state_topic"], configs["Away"]
    assert len({each["unique_id"] for each in configs.values()}) == len(configs) == 12
    states = ("Porch occupancy", "Porch problem", "Yard occupancy", "Yard problem")
    assert [mqtt.received[configs[name]["state_topic"]] for name in states] == [
        b"OFF",
        b"OFF",
        b"None",
        b"ON",
    ]

    rig.add_event(0, frames=["red"], final=False, stays=(ZoneVisit("Top/Step #1", T0, T0 + 9),))
    assert mqtt.receives(zone, b"ON") and mqtt.receives(
        configs["Porch last event"]["image_topic"], jpeg("red")
    )
    rig.add_event(0)
    assert mqtt.receives(zone, b"OFF") and mqtt.receives(configs["Porch occupancy"]["state_topic"], b"OFF")

    for payload in ("nonsense", away["payload_on"]):
        mqtt.client.publish(away["command_topic"], payload)
    assert mqtt.receives(away["state_topic"], b"away") and agent.alerts.preferences().mode == "away"

    CameraRegistry(site.data).remove("Yard")
    assert mqtt.receives("homeassistant/sensor/gatepost/camera-yard-state/config", b"")


def test_a_change_of_mode_waits_until_the_database_can_store_it(mqtt, site, agent, monkeypatch):
    def refuse():
        raise StoreError("the database is locked")

    assert mqtt.receives("gatepost/mode", b"home")
    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(agent._ctx.database, "write", refuse)
        mqtt.client.publish("gatepost/mode/set", "away")
        wait_until(mqtt.publisher.publish)
    mqtt.publisher.publish()
    assert agent.alerts.preferences().mode == "away"
    assert sql(site, "SELECT mode FROM mode_changes ORDER BY id") == [("home",), ("away",)]


def test_the_will_reports_offline_and_a_restarted_broker_gets_every_topic(mqtt, agent):
    assert mqtt.receives("gatepost/status", b"online")
    mqtt.publisher._client.socket().shutdown(socket.SHUT_RDWR)
    wait_until(lambda: mqtt.received["gatepost/status"] == b"offline")
    mqtt.stop()
    wait_until(
        lambda: mqtt.publisher.publish() or "cannot be reached" in (agent.destinations.broker()[1] or "")
    )
    mqtt.received.clear()
    mqtt.start()
    assert mqtt.receives("gatepost/mode", b"home") and mqtt.receives("gatepost/status", b"online")
    assert agent.destinations.broker()[1] is None


def test_health_is_published_and_needs_no_database(mqtt, rig, agent, monkeypatch):
    CameraRegistry(rig.site.data).remove("Yard")
    rig.run(0, 10)
    assert mqtt.receives("gatepost/health", b"ok") and mqtt.receives("gatepost/problem", b"OFF")
    rig.run(10, 20, recording_error="permission denied")
    assert mqtt.receives("gatepost/camera/porch/problem", b"ON") and mqtt.receives(
        "gatepost/health", b"error"
    )
    assert json.loads(mqtt.received["gatepost/health/report"])["summary"] == agent.health.report().summary

    full = Problem(component="store", kind="store_unwritable", level="error", summary="The database is full")
    agent.health.set_check("database", lambda: [full], is_slow=False)
    monkeypatch.setattr(agent._ctx.database, "read", None)
    mqtt.publisher.publish_health()
    wait_until(lambda: b"The database is full" in mqtt.received["gatepost/health/report"])


def test_a_camera_renamed_while_stopped_leaves_no_entities_behind(mqtt, rig, agent):
    rig.run(0, 10)
    assert mqtt.receives("gatepost/camera/porch/state", b"watching")
    mqtt.publisher._connect(None)
    agent.cameras.rename("Porch", "Door")
    assert mqtt.receives("gatepost/camera/door/state", b"watching")

    def has_old_topics():
        mqtt.publisher.publish()  # The state above can come from `publish_health` alone.
        return any(payload for topic, payload in list(mqtt.received.items()) if "porch" in topic)

    wait_until(lambda: not has_old_topics())
