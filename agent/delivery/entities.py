"""What Home Assistant is shown, as MQTT topics and their payloads. It is policy only."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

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
    """Each entity's config comes before its state."""
    found: dict[str, str] = {}

    def entity(component: str, path: str, name: str, **config: str) -> None:
        node, key = slug(root), path.replace("/", "-")
        device = {"identifiers": [node], "name": "Gatepost", "manufacturer": "Gatepost"}
        common = {
            "name": name,
            "unique_id": f"{node}-{key}",
            "availability_topic": f"{root}/status",
            "device": device,
        }
        found[f"{DISCOVERY}/{component}/{node}/{key}/config"] = json.dumps(common | config)

    def sensor(path: str, name: str, kind: str, is_on: bool | None) -> None:
        entity("binary_sensor", path, name, state_topic=f"{root}/{path}", device_class=kind)
        found[f"{root}/{path}"] = "None" if is_on is None else "ON" if is_on else "OFF"

    topics = {"state_topic": f"{root}/mode", "command_topic": f"{root}/mode/set"}
    entity("switch", "mode", "Away", payload_on="away", payload_off="home", **topics)
    found[f"{root}/mode"] = mode
    for view in views:
        at, is_seen = f"camera/{slug(view.camera)}", view.state == "watching"
        # What is not watched is unknown, and not empty.
        sensor(
            f"{at}/occupancy", f"{view.camera} occupancy", "occupancy", view.is_occupied if is_seen else None
        )
        for zone, is_occupied in view.zones.items():
            sensor(
                f"{at}/zone/{slug(zone)}",
                f"{view.camera} {zone} occupancy",
                "occupancy",
                is_occupied if is_seen else None,
            )
        sensor(f"{at}/problem", f"{view.camera} problem", "problem", not is_seen)
        entity("sensor", f"{at}/state", f"{view.camera} state", state_topic=f"{root}/{at}/state")
        found[f"{root}/{at}/state"] = view.state
        entity(
            "image",
            f"{at}/snapshot",
            f"{view.camera} last event",
            image_topic=snapshot_topic(root, view.camera),
        )
    return found
