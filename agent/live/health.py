"""The cameras' and the store's health. Under `serve` it is read from memory, since the store may be down."""

import time
from collections.abc import Callable, Iterator, Mapping

from agent.clock import from_unix
from agent.health.cameras import camera_problems
from agent.health.problem import STARTING, Problem, sentence
from agent.live.intake import Intake
from agent.live.scribe import Scribe
from agent.live.timeline import Timeline
from agent.periodic import Periodic
from agent.results import CameraStatus
from agent.site import Site
from agent.status import camera_status
from agent.store.health import STALE_AFTER
from camera.live.config import CameraConfig
from camera.recording.link import CONNECTING

START_S = 60.0
"""How long a new camera may take to connect and be analysed, before that is an error."""


class LiveHealth:
    def __init__(
        self,
        site: Site,
        intake: Intake,
        scribe: Scribe,
        folder_faults: Mapping[str, str],
        elapsed_s: Callable[[], float] = time.monotonic,
    ) -> None:
        self._site, self._intake, self._scribe, self._folder_faults = site, intake, scribe, folder_faults
        self._elapsed_s = elapsed_s
        self._starting_until_s: dict[str, float] = {}

    def cameras(self) -> list[CameraStatus]:
        timelines = self._intake.unstored()[1]
        return [self._status(config, timelines) for config in self._scribe.cameras()]

    def problems(self) -> Iterator[Problem]:
        if fault := self._scribe.roster_fault:
            yield Problem(
                component="cameras",
                kind="settings_unreadable",
                level="error",
                summary="The cameras' settings cannot be read",
                detail=sentence(fault),
                remedy="Correct cameras.json in the data folder, or restore it from a backup.",
            )
        timelines, configs, overloaded = self._intake.unstored()[1], self._scribe.cameras(), []
        for key in self._starting_until_s.keys() - {config.key for config in configs}:
            self._starting_until_s.pop(key, None)  # If it is added again, it starts again.
        for config in configs:
            camera = self._status(config, timelines)
            sight = timelines.get(config.key, Timeline()).current_sight
            if sight and sight.is_overloaded:
                overloaded.append(camera.name)
            if self._is_starting(config.key, camera):
                summary = f"{camera.name} is starting"
                yield Problem(
                    component="cameras", kind=STARTING, level="notice", summary=summary, camera=camera.name
                )
                continue
            for problem in camera_problems(camera, is_folder=config.is_folder):
                if not (camera.name in overloaded and problem.kind in ("not_analysed", "fallback")):
                    yield problem
        if overloaded:
            yield Problem(
                component="service",
                kind="overloaded",
                level="warning",
                summary="This machine cannot keep up with its cameras",
                detail=f"Events may be late or missed on: {', '.join(overloaded)}. Recording goes on.",
                remedy="Give the cameras substreams, mask areas that always move, or stop other programs.",
            )

    def _is_starting(self, key: str, camera: CameraStatus) -> bool:
        if camera.state == "watching":
            self._starting_until_s[key] = 0.0
        until_s = self._starting_until_s.setdefault(key, self._elapsed_s() + START_S)
        is_on_its_way = camera.state in ("down", "not_analysed") or camera.faults == [CONNECTING]
        return is_on_its_way and self._elapsed_s() < until_s

    def _status(self, config: CameraConfig, timelines: Mapping[str, Timeline]) -> CameraStatus:
        timeline = timelines.get(config.key, Timeline())
        if timeline.link and self._site.clock() - from_unix(timeline.link.at_s) > STALE_AFTER:
            timeline = Timeline()
        state, faults, link, sight = timeline.state, timeline.faults, timeline.link, timeline.current_sight
        if config.is_folder:
            fault = self._folder_faults.get(config.key)
            state, faults = ("offline", [fault]) if fault else ("watching", [])
        seen_s = link.received_until_s if link else None
        return CameraStatus(
            name=config.name,
            online=state not in ("down", "offline"),
            state=state,  # type: ignore[arg-type]
            recording=timeline.is_recording,
            decoding=sight.decoding if sight else None,
            last_seen=from_unix(seen_s).astimezone(self._site.zone) if seen_s else None,
            faults=faults,
        )


def store_problems(writing: Periodic) -> Iterator[Problem]:
    """`writing` stores a heartbeat every two seconds, so it finds a full, locked or absent database."""
    if writing.since_success_s > STALE_AFTER.total_seconds():
        cause = sentence(writing.failure or "it is not answering")
        yield Problem(
            component="store",
            kind="store_unwritable",
            level="error",
            summary="The database cannot be written",
            detail=f"Events and their alerts are held up. {cause}",
            remedy="Make room on the data folder's disk, close any program that has the database open, "
            "or start the database server.",
        )


def stored_camera_problems(site: Site) -> Iterator[Problem]:
    """From the last heartbeat, for a process that is not `serve`."""
    folders = {config.name for config in site.configs().values() if config.is_folder}
    for camera in camera_status(site):
        yield from camera_problems(camera, is_folder=camera.name in folders)


def refused_file_problems(site: Site) -> Iterator[Problem]:
    folders = {config.name for config in site.configs().values() if config.is_folder}
    if folders:
        stored = stored_camera_problems(site)
        yield from (each for each in stored if each.camera in folders and each.level == "notice")
