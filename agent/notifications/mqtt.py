"""Publishes camera state to MQTT, as Home Assistant entities."""

from __future__ import annotations

import hashlib
import json
import logging
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import unquote, urlsplit

from sqlmodel import Session, col, select

from agent.context import AppContext
from agent.db.cameras import find_camera
from agent.db.database import read_meta, write_meta
from agent.db.events import newest_events
from agent.db.tables import EventRow
from agent.errors import BadInput, NotFound
from agent.health.report import HealthReport
from agent.media.clips import privacy_masks
from agent.media.service import MediaService
from agent.notifications.outbox import change_preferences, read_preferences
from agent.schemas import CameraStatus
from agent.status import camera_status
from camera.names import fold
from camera.recording.segments import masks_tag

if TYPE_CHECKING:
    from paho.mqtt.client import Client, MQTTMessage


log = logging.getLogger(__name__)

URL_KEY, ERROR_KEY = "mqtt_url", "mqtt_fault"
KEEPALIVE_S = 30
OCCUPANCY_HOLD = timedelta(seconds=3)
"""An event runs on for two seconds after its last track."""

DISCOVERY = "homeassistant"

# MERGED
# Keeps an MQTT broker up to date, and takes the mode from it.


@dataclass(frozen=True, slots=True)
class MqttBroker:
    host: str
    port: int
    is_tls: bool
    root: str
    user: str | None
    password: str | None = field(repr=False)

    @classmethod
    def of(cls, url: str) -> MqttBroker:
        wrong = BadInput("a broker's address is mqtt://[user:password@]host[:port][/topic], or mqtts://")
        try:
            parts = urlsplit(url.strip())
            port, root = (
                parts.port or (8883 if parts.scheme == "mqtts" else 1883),
                parts.path.strip("/") or "gatepost",
            )
        except ValueError:
            raise wrong from None
        if (
            parts.scheme not in ("mqtt", "mqtts")
            or not parts.hostname
            or not re.fullmatch(r"[\w/-]+", root, re.ASCII)
        ):
            raise wrong
        user, password = (each and unquote(each) for each in (parts.username, parts.password))
        return cls(parts.hostname, port, parts.scheme == "mqtts", root, user, password)

    def __str__(self) -> str:
        return f"mqtt{'s' * self.is_tls}://{self.host}:{self.port}/{self.root}"


class MqttPublisher:
    """Everything is retained, so Home Assistant finds it whenever it starts. One thread calls `publish`."""

    def __init__(self, ctx: AppContext, read_health: Callable[[], HealthReport]) -> None:
        self._ctx, self._library, self._read_health = ctx, MediaService(ctx), read_health
        self._publishing = threading.Lock()
        self._broker: MqttBroker | None = None
        self._client: Client | None = None
        self._sent: dict[str, dict[str, object]] = {}
        self._is_fresh = False
        self._wanted_mode: str | None = None
        self._fault: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connect(None)

    def publish(self) -> None:
        with self._ctx.database.read() as session:
            url, noted = read_meta(session, URL_KEY), read_meta(session, ERROR_KEY)
        if (broker := MqttBroker.of(url) if url else None) != self._broker:
            self._connect(broker)
        mode, self._wanted_mode, fault = self._wanted_mode, None, self._fault
        if mode or fault != noted:
            with self._ctx.database.write() as session:
                write_meta(session, ERROR_KEY, fault)
                change_preferences(session, **({"mode": mode} if mode else {}))
            if fault and fault != noted:
                log.warning("MQTT: %s", fault)
        if broker and self._client and self._client.is_connected():
            cameras = camera_status(self._ctx)
            with self._ctx.database.read() as session:
                views = [self._view(session, camera) for camera in cameras]
                wanted: dict[str, Any] = event_payloads(broker.root, read_preferences(session).mode, views)
                wanted |= {
                    snapshot_topic(broker.root, each.name): self._snapshot(session, each.name)
                    for each in cameras
                }
            self._publish("events", broker, wanted, lambda: self._former_topics(broker.root, views))

    def _former_topics(self, root: str, views: Sequence[CameraOccupancy]) -> set[str]:
        """Those of cameras' earlier names, which may have been changed while `serve` was stopped."""
        history = self._ctx.registry.history()
        former = [replace(view, camera=name) for view in views for name in history.former_names(view.camera)]
        in_use = {topic for view in views for topic in camera_topics(root, view)}
        return {topic for view in former for topic in camera_topics(root, view)} - in_use

    def publish_health(self) -> None:
        """It needs no store, so a thread of its own can go on while `publish` is stuck."""
        if broker := self._broker:
            self._publish("health", broker, health_payloads(broker.root, self._read_health()))

    def _publish(
        self, group: str, broker: MqttBroker, wanted: Mapping[str, Any], former: Callable[[], set[str]] = set
    ) -> None:
        with self._publishing:
            client = self._client
            if broker != self._broker or client is None or not client.is_connected():
                return
            if self._is_fresh:  # The broker may have lost what it retained.
                self._is_fresh = False
                self._sent = {name: dict.fromkeys(topics) for name, topics in self._sent.items()}
            sent = self._sent[group] if group in self._sent else dict.fromkeys(former())
            for topic in sent.keys() - wanted.keys():  # An empty config removes its entity.
                client.publish(topic, b"", 1, retain=True)
            for topic, value in wanted.items():
                if value != sent.get(topic):
                    payload = self._payload(value)
                    client.publish(topic, payload, int(isinstance(payload, str)), retain=True)
            self._sent[group] = dict(wanted)

    def _snapshot(self, session: Session, camera: str) -> tuple[int, bool, str] | str:
        """What changes whenever the picture should be sent again. An empty text clears the retained one."""
        newest = _newest_event(session, camera)
        return (*newest, masks_tag(privacy_masks(self._ctx, session, camera))) if newest else ""

    def _payload(self, value: str | tuple[int, bool, str]) -> str | bytes:
        try:
            return self._library.snapshot_path(value[0]).read_bytes() if isinstance(value, tuple) else value
        except (NotFound, OSError) as error:
            log.info("No snapshot is published: %s", error)
            return ""

    def _view(self, session: Session, camera: CameraStatus) -> CameraOccupancy:
        ongoing = newest_events(session, self._ctx.zone, col(EventRow.is_ongoing).is_(True))
        events, config = (
            [each for each in ongoing if fold(each.camera) == fold(camera.name)],
            self._ctx.camera_config(camera.name),
        )
        inside = {
            stay.zone
            for e in events
            for track in e.tracks
            for stay in track.zones
            if e.end - stay.end <= OCCUPANCY_HOLD
        }
        zones = {zone.name: zone.name in inside for zone in config.layout.zones} if config else {}
        return CameraOccupancy(camera.name, camera.state, bool(events), zones)

    def _connect(self, broker: MqttBroker | None) -> None:
        with self._publishing:
            if self._client and self._broker:
                # A broker publishes no will after an orderly goodbye.
                self._client.publish(f"{self._broker.root}/status", "offline", 0, retain=True)
                self._client.disconnect()
                self._client.loop_stop()
            self._broker, self._client, self._sent, self._fault = broker, None, {}, None
            if broker:
                self._client = self._new_client(broker)

    def _new_client(self, broker: MqttBroker) -> Client:
        from paho.mqtt.client import Client
        from paho.mqtt.enums import CallbackAPIVersion

        def connected(client: Client, _: Any, __: Any, reason: Any, ___: Any) -> None:
            self._fault, self._is_fresh = f"{broker} refused: {reason}" if reason.is_failure else None, True
            client.subscribe(f"{broker.root}/mode/set", 1)

        def told(_: Client, __: Any, message: MQTTMessage) -> None:
            # One that was retained is old, and would undo the owner's choice at each reconnection.
            if message.payload in (b"home", b"away") and not message.retain:
                self._wanted_mode = message.payload.decode()

        client = Client(CallbackAPIVersion.VERSION2)
        client.on_connect, client.on_message = connected, told
        client.on_connect_fail = lambda *_: setattr(self, "_fault", f"{broker} cannot be reached")
        client.username_pw_set(broker.user, broker.password)
        client.will_set(f"{broker.root}/status", "offline", 1, retain=True)
        client.reconnect_delay_set(1, 15)
        client.max_queued_messages_set(5000)
        if broker.is_tls:
            client.tls_set()
        client.connect_async(broker.host, broker.port, KEEPALIVE_S)
        client.loop_start()
        return client


def _newest_event(session: Session, camera: str) -> tuple[int, bool] | None:
    """An event's snapshot is sent as it opens, and again as it closes."""
    if (found := find_camera(session, camera)) is None:
        return None
    events = select(EventRow.id, EventRow.is_ongoing).where(EventRow.camera_id == found.id)
    newest = session.exec(events.order_by(col(EventRow.start_at).desc()).limit(1)).first()
    return (newest[0], newest[1]) if newest else None


# MERGED
# What Home Assistant is shown, as MQTT topics and their payloads. It is policy only.


@dataclass(frozen=True, slots=True)
class CameraOccupancy:
    camera: str
    state: str
    is_occupied: bool
    zones: Mapping[str, bool]


def slug(name: str) -> str:
    """Safe in a topic and in an id. Names that differ only in what that leaves out stay apart."""
    plain = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
    is_whole = plain == name.lower().replace(" ", "_") and "_" not in name
    return plain if is_whole else f"{plain}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def snapshot_topic(root: str, camera: str) -> str:
    return f"{root}/camera/{slug(camera)}/snapshot"


def event_payloads(root: str, mode: str, views: Sequence[CameraOccupancy]) -> dict[str, str]:
    """What comes from the store: the mode, occupancy and snapshots."""
    entities = _Entities(root)
    topics = {"state_topic": f"{root}/mode", "command_topic": f"{root}/mode/set"}
    entities.add("switch", "mode", "Away", mode, payload_on="away", payload_off="home", **topics)
    for view in views:
        entities.add_camera_events(view)
    return entities.payloads


def health_payloads(root: str, health: HealthReport) -> dict[str, str]:
    """What comes from the health report."""
    entities = _Entities(root)
    topics = {"state_topic": f"{root}/health", "json_attributes_topic": f"{root}/health/report"}
    entities.add("sensor", "health", "Health", health.status, **topics)
    entities.payloads[f"{root}/health/report"] = health.model_dump_json(include={"summary", "problems"})
    entities.add_binary("problem", "Problem", "problem", health.status != "ok")
    for camera in health.cameras:
        errors = [each for each in health.problems if each.level == "error"]
        is_unrecorded = any(
            each.camera == camera.name or (each.component == "disk" and not camera.recording)
            for each in errors
        )
        entities.add_camera_health(camera.name, camera.state, camera.state != "watching" or is_unrecorded)
    return entities.payloads | {f"{root}/status": "online"}


def camera_topics(root: str, view: CameraOccupancy) -> set[str]:
    """Every topic that one camera has."""
    entities = _Entities(root)
    entities.add_camera_events(view)
    entities.add_camera_health(view.camera, view.state, has_problem=False)
    return {*entities.payloads, snapshot_topic(root, view.camera)}


class _Entities:
    """Each entity's config comes before its state."""

    def __init__(self, root: str) -> None:
        self._root = root
        self.payloads: dict[str, str] = {}

    def add(self, component: str, path: str, name: str, state: str | None, **config: str) -> None:
        node, key = slug(self._root), path.replace("/", "-")
        common = {
            "name": name,
            "unique_id": f"{node}-{key}",
            "availability_topic": f"{self._root}/status",
            "device": {"identifiers": [node], "name": "Gatepost", "manufacturer": "Gatepost"},
        }
        self.payloads[f"{DISCOVERY}/{component}/{node}/{key}/config"] = json.dumps(common | config)
        if state is not None:
            self.payloads[f"{self._root}/{path}"] = state

    def add_binary(self, path: str, name: str, kind: str, is_on: bool | None) -> None:
        state = "None" if is_on is None else "ON" if is_on else "OFF"
        self.add("binary_sensor", path, name, state, state_topic=f"{self._root}/{path}", device_class=kind)

    def add_camera_events(self, view: CameraOccupancy) -> None:
        at, is_seen = f"camera/{slug(view.camera)}", view.state == "watching"
        # What is not watched is unknown, and not empty.
        name = f"{view.camera} occupancy"
        self.add_binary(f"{at}/occupancy", name, "occupancy", view.is_occupied if is_seen else None)
        for zone, is_occupied in view.zones.items():
            name = f"{view.camera} {zone} occupancy"
            self.add_binary(f"{at}/zone/{slug(zone)}", name, "occupancy", is_occupied if is_seen else None)
        topic = snapshot_topic(self._root, view.camera)
        self.add("image", f"{at}/snapshot", f"{view.camera} last event", None, image_topic=topic)

    def add_camera_health(self, camera: str, state: str, has_problem: bool) -> None:
        at = f"camera/{slug(camera)}"
        self.add_binary(f"{at}/problem", f"{camera} problem", "problem", has_problem)
        self.add("sensor", f"{at}/state", f"{camera} state", state, state_topic=f"{self._root}/{at}/state")
