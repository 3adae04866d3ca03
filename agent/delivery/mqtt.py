"""Keeps an MQTT broker up to date, and takes the mode from it."""

from __future__ import annotations

import logging
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import unquote, urlsplit

from sqlmodel import Session, col, select

from agent.alerts.preferences import change_preferences, read_preferences
from agent.delivery.entities import View, camera_topics, health_payloads, payloads, snapshot_topic
from agent.errors import BadInput, NotFound
from agent.footage.cutting import privacy_of
from agent.footage.library import Library
from agent.health.problem import Health
from agent.results import CameraStatus
from agent.site import Site
from agent.status import camera_status
from agent.store.cameras import find_camera
from agent.store.events import newest_events
from agent.store.notes import read_note, write_note
from agent.store.tables import EventRow
from camera.names import fold
from camera.recording.segments import masks_tag

if TYPE_CHECKING:
    from paho.mqtt.client import Client, MQTTMessage

log = logging.getLogger(__name__)

URL_NOTE, FAULT_NOTE = "mqtt_url", "mqtt_fault"
KEEPALIVE_S = 30
STILL_THERE = timedelta(seconds=3)
"""An event runs on for two seconds after its last track."""


@dataclass(frozen=True, slots=True)
class Broker:
    host: str
    port: int
    is_tls: bool
    root: str
    user: str | None
    password: str | None = field(repr=False)

    @classmethod
    def of(cls, url: str) -> Broker:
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


class Bridge:
    """Everything is retained, so Home Assistant finds it whenever it starts. One thread calls `publish`."""

    def __init__(self, site: Site, read_health: Callable[[], Health]) -> None:
        self._site, self._library, self._read_health = site, Library(site), read_health
        self._publishing = threading.Lock()
        self._broker: Broker | None = None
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
        with self._site.database.read() as session:
            url, noted = read_note(session, URL_NOTE), read_note(session, FAULT_NOTE)
        if (broker := Broker.of(url) if url else None) != self._broker:
            self._connect(broker)
        mode, self._wanted_mode, fault = self._wanted_mode, None, self._fault
        if mode or fault != noted:
            with self._site.database.write() as session:
                write_note(session, FAULT_NOTE, fault)
                change_preferences(session, **({"mode": mode} if mode else {}))
            if fault and fault != noted:
                log.warning("MQTT: %s", fault)
        if broker and self._client and self._client.is_connected():
            cameras = camera_status(self._site)
            with self._site.database.read() as session:
                views = [self._view(session, camera) for camera in cameras]
                wanted: dict[str, Any] = payloads(broker.root, read_preferences(session).mode, views)
                wanted |= {
                    snapshot_topic(broker.root, each.name): self._snapshot(session, each.name)
                    for each in cameras
                }
            self._publish("events", broker, wanted, lambda: self._former_topics(broker.root, views))

    def _former_topics(self, root: str, views: Sequence[View]) -> set[str]:
        """Those of cameras' earlier names, which may have been changed while `serve` was stopped."""
        history = self._site.roster.history()
        former = [replace(view, camera=name) for view in views for name in history.former_names(view.camera)]
        in_use = {topic for view in views for topic in camera_topics(root, view)}
        return {topic for view in former for topic in camera_topics(root, view)} - in_use

    def publish_health(self) -> None:
        """It needs no store, so a thread of its own can go on while `publish` is stuck."""
        if broker := self._broker:
            self._publish("health", broker, health_payloads(broker.root, self._read_health()))

    def _publish(
        self, group: str, broker: Broker, wanted: Mapping[str, Any], former: Callable[[], set[str]] = set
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
        newest = _newest(session, camera)
        return (*newest, masks_tag(privacy_of(self._site, session, camera))) if newest else ""

    def _payload(self, value: str | tuple[int, bool, str]) -> str | bytes:
        try:
            return self._library.snapshot_path(value[0]).read_bytes() if isinstance(value, tuple) else value
        except (NotFound, OSError) as error:
            log.info("No snapshot is published: %s", error)
            return ""

    def _view(self, session: Session, camera: CameraStatus) -> View:
        ongoing = newest_events(session, self._site.zone, col(EventRow.is_ongoing).is_(True))
        events, config = (
            [each for each in ongoing if fold(each.camera) == fold(camera.name)],
            self._site.config(camera.name),
        )
        inside = {
            stay.zone
            for e in events
            for track in e.tracks
            for stay in track.zones
            if e.end - stay.end <= STILL_THERE
        }
        zones = {zone.name: zone.name in inside for zone in config.layout.zones} if config else {}
        return View(camera.name, camera.state, bool(events), zones)

    def _connect(self, broker: Broker | None) -> None:
        with self._publishing:
            if self._client and self._broker:
                # A broker publishes no will after an orderly goodbye.
                self._client.publish(f"{self._broker.root}/status", "offline", 0, retain=True)
                self._client.disconnect()
                self._client.loop_stop()
            self._broker, self._client, self._sent, self._fault = broker, None, {}, None
            if broker:
                self._client = self._new_client(broker)

    def _new_client(self, broker: Broker) -> Client:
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


def _newest(session: Session, camera: str) -> tuple[int, bool] | None:
    """An event's snapshot is sent as it opens, and again as it closes."""
    if (found := find_camera(session, camera)) is None:
        return None
    events = select(EventRow.id, EventRow.is_ongoing).where(EventRow.camera_id == found.id)
    newest = session.exec(events.order_by(col(EventRow.start_at).desc()).limit(1)).first()
    return (newest[0], newest[1]) if newest else None
