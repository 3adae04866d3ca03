"""What Home Assistant is shown, as MQTT topics and their payloads. It is policy only."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from agent.health.problem import Health

DISCOVERY = "homeassistant"


@dataclass(frozen=True, slots=True)
class View:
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


def payloads(root: str, mode: str, views: Sequence[View]) -> dict[str, str]:
    """What comes from the store: the mode, occupancy and snapshots."""
    entities = _Entities(root)
    topics = {"state_topic": f"{root}/mode", "command_topic": f"{root}/mode/set"}
    entities.add("switch", "mode", "Away", mode, payload_on="away", payload_off="home", **topics)
    for view in views:
        entities.add_camera_events(view)
    return entities.payloads


def health_payloads(root: str, health: Health) -> dict[str, str]:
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


def camera_topics(root: str, view: View) -> set[str]:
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

    def add_camera_events(self, view: View) -> None:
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
