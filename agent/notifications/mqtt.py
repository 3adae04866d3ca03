"""Publishes camera state to an MQTT broker as Home Assistant entities, and receives changes of mode."""

from __future__ import annotations

import hashlib
import json
import logging
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from sqlmodel import Session, col, select

from agent.context import AppContext
from agent.db.cameras import find_camera
from agent.db.database import read_meta, write_meta
from agent.db.events import newest_events
from agent.db.modes import record_mode
from agent.db.tables import EventRow
from agent.errors import BadInput, NotFound
from agent.health.report import HealthReport
from agent.media.clips import privacy_masks
from agent.media.service import MediaService
from agent.notifications.outbox import change_preferences, read_preferences
from agent.schemas import CameraStatus, Event
from agent.status import camera_status
from camera.names import fold
from camera.recording.segments import masks_tag

if TYPE_CHECKING:
    from paho.mqtt.client import Client, MQTTMessage

log = logging.getLogger(__name__)

URL_KEY, ERROR_KEY = "mqtt_url", "mqtt_fault"
KEEPALIVE_S = 30
OCCUPANCY_HOLD = timedelta(seconds=3)
"""How long a zone stays occupied. An event continues for two seconds after its last track ends."""

DISCOVERY_PREFIX = "homeassistant"


@dataclass(frozen=True, slots=True)
class MqttBroker:
    host: str
    port: int
    is_tls: bool
    root: str
    user: str | None
    password: str | None = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> MqttBroker:
        invalid = BadInput("a broker's address is mqtt://[user:password@]host[:port][/topic], or mqtts://")
        try:
            parts = urlsplit(url.strip())
            port = parts.port or (8883 if parts.scheme == "mqtts" else 1883)
        except ValueError:
            raise invalid from None
        root = parts.path.strip("/") or "gatepost"
        is_valid = parts.scheme in ("mqtt", "mqtts") and re.fullmatch(r"[\w/-]+", root, re.ASCII)
        if not (is_valid and parts.hostname):
            raise invalid
        user, password = (each and unquote(each) for each in (parts.username, parts.password))
        return cls(parts.hostname, port, parts.scheme == "mqtts", root, user, password)

    def __str__(self) -> str:
        return f"{'mqtts' if self.is_tls else 'mqtt'}://{self.host}:{self.port}/{self.root}"


class MqttPublisher:
    """Publishes retained topics, so that Home Assistant finds them whenever it starts."""

    def __init__(self, ctx: AppContext, read_health: Callable[[], HealthReport]) -> None:
        self._ctx, self._media, self._read_health = ctx, MediaService(ctx), read_health
        self._lock = threading.Lock()
        self._broker: MqttBroker | None = None
        self._client: Client | None = None
        self._sent: dict[str, dict[str, object]] = {}
        self._has_reconnected = False
        self._requested_mode: str | None = None
        self._error: str | None = None

    def close(self) -> None:
        self._connect(None)

    def publish(self) -> None:
        """Applies a changed broker or mode, and publishes what has changed. Call it from one thread."""
        with self._ctx.database.read() as session:
            url, stored_error = read_meta(session, URL_KEY), read_meta(session, ERROR_KEY)
        if (broker := MqttBroker.parse(url) if url else None) != self._broker:
            self._connect(broker)
        mode, error = self._requested_mode, self._error
        if mode or error != stored_error:
            with self._ctx.database.write() as session:
                write_meta(session, ERROR_KEY, error)
                preferences = change_preferences(session, **({"mode": mode} if mode else {}))
                record_mode(session, preferences.mode, self._ctx.clock())
            if mode == self._requested_mode:  # Another request may have arrived meanwhile.
                self._requested_mode = None
            if error and error != stored_error:
                log.warning("MQTT: %s", error)
        if broker and self._client and self._client.is_connected():
            self._publish_events(broker)

    def _publish_events(self, broker: MqttBroker) -> None:
        """Publishes the mode, and each camera's occupancy and latest snapshot."""
        root, cameras = broker.root, camera_status(self._ctx)
        with self._ctx.database.read() as session:
            ongoing = newest_events(session, self._ctx.zone, col(EventRow.is_ongoing).is_(True))
            occupancies = [self._occupancy(camera, ongoing) for camera in cameras]
            wanted: dict[str, Any] = _event_payloads(root, read_preferences(session).mode, occupancies)
            for camera in cameras:
                wanted[_snapshot_topic(root, camera.name)] = self._snapshot_version(session, camera.name)
        self._publish("events", broker, wanted, lambda: self._former_topics(root, occupancies))

    def _former_topics(self, root: str, occupancies: Sequence[_CameraOccupancy]) -> set[str]:
        """Returns the topics of cameras' earlier names, as after a rename while `serve` was stopped."""
        history = self._ctx.registry.history()
        former = [
            replace(occupancy, camera=name)
            for occupancy in occupancies
            for name in history.former_names(occupancy.camera)
        ]
        in_use = {topic for occupancy in occupancies for topic in _camera_topics(root, occupancy)}
        return {topic for occupancy in former for topic in _camera_topics(root, occupancy)} - in_use

    def publish_health(self) -> None:
        """Publishes the health report. It needs no database, so it works while `publish` is stuck."""
        if broker := self._broker:
            self._publish("health", broker, _health_payloads(broker.root, self._read_health()))

    def _publish(
        self, group: str, broker: MqttBroker, wanted: Mapping[str, Any], former: Callable[[], set[str]] = set
    ) -> None:
        """Publishes the topics of a group that have changed, and clears those that are gone."""
        with self._lock:
            client = self._client
            if broker != self._broker or client is None or not client.is_connected():
                return
            if self._has_reconnected:  # The broker may have lost what it retained.
                self._has_reconnected = False
                self._sent = {name: dict.fromkeys(topics) for name, topics in self._sent.items()}
            sent = self._sent[group] if group in self._sent else dict.fromkeys(former())
            for topic in sent.keys() - wanted.keys():  # An empty config removes its entity.
                client.publish(topic, b"", 1, retain=True)
            for topic, value in wanted.items():
                if value != sent.get(topic):
                    payload = self._payload(value)
                    client.publish(topic, payload, int(isinstance(payload, str)), retain=True)
            self._sent[group] = dict(wanted)

    def _snapshot_version(self, session: Session, camera: str) -> tuple[int, bool, str] | str:
        """Returns a value that changes when the snapshot must be sent again, or "" to clear it."""
        if (row := find_camera(session, camera)) is None:
            return ""
        events = select(EventRow.id, EventRow.is_ongoing).where(EventRow.camera_id == row.id)
        newest = session.exec(events.order_by(col(EventRow.start_at).desc()).limit(1)).first()
        return (*newest, masks_tag(privacy_masks(self._ctx, session, camera))) if newest else ""

    def _payload(self, value: str | tuple[int, bool, str]) -> str | bytes:
        try:
            return self._media.snapshot_path(value[0]).read_bytes() if isinstance(value, tuple) else value
        except (NotFound, OSError) as error:
            log.info("Cannot publish a snapshot to MQTT: %s", error)
            return ""

    def _occupancy(self, camera: CameraStatus, ongoing: Sequence[Event]) -> _CameraOccupancy:
        events = [each for each in ongoing if fold(each.camera) == fold(camera.name)]
        config = self._ctx.camera_config(camera.name)
        inside = {
            visit.zone
            for event in events
            for track in event.tracks
            for visit in track.zones
            if event.end - visit.end <= OCCUPANCY_HOLD
        }
        zones = {zone.name: zone.name in inside for zone in config.layout.zones} if config else {}
        return _CameraOccupancy(camera.name, camera.state, bool(events), zones)

    def _connect(self, broker: MqttBroker | None) -> None:
        with self._lock:
            if self._client and self._broker:
                # The broker does not publish the will after a clean disconnect.
                self._client.publish(f"{self._broker.root}/status", "offline", 0, retain=True)
                self._client.disconnect()
                self._client.loop_stop()
            self._broker, self._client, self._sent, self._error = broker, None, {}, None
            if broker:
                self._client = self._new_client(broker)

    def _new_client(self, broker: MqttBroker) -> Client:
        from paho.mqtt.client import Client
        from paho.mqtt.enums import CallbackAPIVersion

        def on_connect(client: Client, _: Any, __: Any, reason: Any, ___: Any) -> None:
            self._error = f"{broker} refused: {reason}" if reason.is_failure else None
            self._has_reconnected = True
            client.subscribe(f"{broker.root}/mode/set", 1)

        def on_connect_fail(*_: object) -> None:
            self._error = f"{broker} cannot be reached"

        def on_message(_: Client, __: Any, message: MQTTMessage) -> None:
            # A retained command is old, and would undo the owner's choice at each reconnection.
            if message.payload in (b"home", b"away") and not message.retain:
                self._requested_mode = message.payload.decode()

        client = Client(CallbackAPIVersion.VERSION2)
        client.on_connect, client.on_message = on_connect, on_message
        client.on_connect_fail = on_connect_fail
        client.username_pw_set(broker.user, broker.password)
        client.will_set(f"{broker.root}/status", "offline", 1, retain=True)
        client.reconnect_delay_set(1, 15)
        client.max_queued_messages_set(5000)
        if broker.is_tls:
            client.tls_set()
        client.connect_async(broker.host, broker.port, KEEPALIVE_S)
        client.loop_start()
        return client


@dataclass(frozen=True, slots=True)
class _CameraOccupancy:
    camera: str
    state: str
    is_occupied: bool
    zones: Mapping[str, bool]


def _slug(name: str) -> str:
    """Makes a name safe for a topic or an id. A hash keeps names apart that would otherwise collide."""
    plain = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
    is_lossless = plain == name.lower().replace(" ", "_") and "_" not in name
    return plain if is_lossless else f"{plain}_{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def _snapshot_topic(root: str, camera: str) -> str:
    return f"{root}/camera/{_slug(camera)}/snapshot"


def _event_payloads(root: str, mode: str, occupancies: Sequence[_CameraOccupancy]) -> dict[str, str]:
    """Returns the payloads for the mode and for each camera's occupancy, by topic."""
    entities = _Entities(root)
    topics = {"state_topic": f"{root}/mode", "command_topic": f"{root}/mode/set"}
    entities.add("switch", "mode", "Away", mode, payload_on="away", payload_off="home", **topics)
    for occupancy in occupancies:
        entities.add_camera_events(occupancy)
    return entities.payloads


def _health_payloads(root: str, health: HealthReport) -> dict[str, str]:
    """Returns the payloads for the health report, by topic."""
    entities = _Entities(root)
    topics = {"state_topic": f"{root}/health", "json_attributes_topic": f"{root}/health/report"}
    entities.add("sensor", "health", "Health", health.status, **topics)
    entities.payloads[f"{root}/health/report"] = health.model_dump_json(include={"summary", "problems"})
    entities.add_binary("problem", "Problem", "problem", health.status != "ok")
    errors = [each for each in health.problems if each.level == "error"]
    for camera in health.cameras:
        is_unrecorded = any(
            each.camera == camera.name or (each.component == "disk" and not camera.recording)
            for each in errors
        )
        entities.add_camera_health(camera.name, camera.state, camera.state != "watching" or is_unrecorded)
    return entities.payloads | {f"{root}/status": "online"}


def _camera_topics(root: str, occupancy: _CameraOccupancy) -> set[str]:
    """Returns every topic of one camera."""
    entities = _Entities(root)
    entities.add_camera_events(occupancy)
    entities.add_camera_health(occupancy.camera, occupancy.state, has_problem=False)
    return {*entities.payloads, _snapshot_topic(root, occupancy.camera)}


class _Entities:
    """Collects payloads in the order to publish them: each entity's config before its state."""

    def __init__(self, root: str) -> None:
        self._root = root
        self.payloads: dict[str, str] = {}

    def add(self, component: str, path: str, name: str, state: str | None, **config: str) -> None:
        node, key = _slug(self._root), path.replace("/", "-")
        common = {
            "name": name,
            "unique_id": f"{node}-{key}",
            "availability_topic": f"{self._root}/status",
            "device": {"identifiers": [node], "name": "Gatepost", "manufacturer": "Gatepost"},
        }
        self.payloads[f"{DISCOVERY_PREFIX}/{component}/{node}/{key}/config"] = json.dumps(common | config)
        if state is not None:
            self.payloads[f"{self._root}/{path}"] = state

    def add_binary(self, path: str, name: str, kind: str, is_on: bool | None) -> None:
        state = "None" if is_on is None else "ON" if is_on else "OFF"
        self.add("binary_sensor", path, name, state, state_topic=f"{self._root}/{path}", device_class=kind)

    def add_camera_events(self, occupancy: _CameraOccupancy) -> None:
        path, is_watched = f"camera/{_slug(occupancy.camera)}", occupancy.state == "watching"
        # The occupancy of a camera that is not being watched is unknown, not empty.
        name = f"{occupancy.camera} occupancy"
        self.add_binary(f"{path}/occupancy", name, "occupancy", occupancy.is_occupied if is_watched else None)
        for zone, is_occupied in occupancy.zones.items():
            name = f"{occupancy.camera} {zone} occupancy"
            self.add_binary(
                f"{path}/zone/{_slug(zone)}", name, "occupancy", is_occupied if is_watched else None
            )
        topic = _snapshot_topic(self._root, occupancy.camera)
        self.add("image", f"{path}/snapshot", f"{occupancy.camera} last event", None, image_topic=topic)

    def add_camera_health(self, camera: str, state: str, has_problem: bool) -> None:
        path = f"camera/{_slug(camera)}"
        self.add_binary(f"{path}/problem", f"{camera} problem", "problem", has_problem)
        self.add(
            "sensor", f"{path}/state", f"{camera} state", state, state_topic=f"{self._root}/{path}/state"
        )
