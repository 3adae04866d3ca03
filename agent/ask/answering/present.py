"""Answers about this very moment, from the cameras' newest pictures."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import reduce

from agent.ask.answering.finding import GAP_WORDS, as_window
from agent.ask.answering.inspection import said
from agent.ask.answering.wording import listed, moment, tally
from agent.ask.query import Query
from agent.ask.reading.references import IT
from agent.coverage import Hole
from agent.looking.claims import Claim, presence_question, question_of, read_claim
from agent.looking.judge import Judge
from agent.looking.look import Looker
from agent.looking.scene import Scene
from agent.looking.stored import decoded, frames_near
from agent.results import Answer
from agent.site import Site
from agent.spans import Span
from agent.status import camera_status
from camera.box import WHOLE_PICTURE, Box
from camera.detection import Detector, DetectorError
from camera.pictures import cut

MOST_CAMERAS = 6
STILL_NOW = timedelta(minutes=1)


@dataclass(frozen=True, slots=True)
class Eyes:
    new_detector: Callable[[], Detector]
    """Called only when a question needs one, since it may have to be loaded."""
    newest_picture: Callable[[str], bytes | None] = lambda _: None
    """Of a live camera, by its name, with its privacy masks."""


def _no_detector() -> Detector:
    raise DetectorError("There is no detector to look with")


BLIND = Eyes(_no_detector)


def at_present(site: Site, judge: Judge, eyes: Eyes, query: Query, now: datetime) -> Answer:
    cameras = [c for c in camera_status(site) if query.where.has(c.name)]
    if not cameras or abs(now - site.clock()) > STILL_NOW:
        return Answer(
            answer="I cannot say: I have no live picture to look at. Ask about a time that is past."
        )
    instant = Span(now, now)
    lines, holes, counts = [], [], []
    for place, camera in enumerate(cameras):
        is_clear = camera.state in ("watching", "not_analysed") and place < MOST_CAMERAS
        if not (jpeg := eyes.newest_picture(camera.name) if is_clear else None):
            holes.append(
                Hole(camera.name, instant, "not_watched" if camera.state == "watching" else camera.state)
            )
            continue
        scene = live_scene(site, camera.name, query.where.zones, jpeg, now, eyes.new_detector)
        text, count = _reply(scene, judge, query, camera.name)
        lines.append(f"{camera.name}: {text}" if len(cameras) > 1 else text)
        counts.append(count)
    where = listed(
        [camera.name for camera in cameras if all(camera.name != hole.camera for hole in holes)] or [""]
    )
    lines.append(
        f"That is from the picture on {where} at {moment(now, site.zone)}." if counts else "I cannot say."
    )
    if holes:
        lines.append(
            f"Not looked at: {listed([f'{h.camera} ({GAP_WORDS[h.reason].lower()})' for h in holes])}."
        )
    notes = [
        *query.notes,
        *(f'I cannot tell whether it is "{who}".' for who in (query.subject.role, query.subject.name) if who),
    ]
    return Answer(
        answer="\n".join([*lines, *notes]),
        window=as_window(instant, site.zone),
        windows=[as_window(instant, site.zone)],
        count=sum(filter(None, counts)) if counts and None not in counts else None,
        gaps=[hole.as_gap(site.zone) for hole in holes],
        intent=query.intent,
        notes=notes,
    )


def live_scene(
    site: Site,
    camera: str,
    named: Sequence[str],
    jpeg: bytes,
    now: datetime,
    detector: Callable[[], Detector],
) -> Scene:
    """Of the `named` zones, if any, which are taken as the rectangle around them."""
    config = site.config(camera)
    zones = [zone for zone in config.layout.zones if zone.name in named] if config else []
    corners = [Box(x, y, x, y) for zone in zones for x, y in zone.corners]
    region = reduce(Box.union, corners).grown(0.1).clipped() if corners else WHOLE_PICTURE
    return Scene(
        cut(decoded(jpeg), region),
        lambda: [cut(each, region) for each in frames_near(site, camera, now)],
        detector,
    )


def _reply(scene: Scene, judge: Judge, query: Query, camera: str) -> tuple[str, int | None]:
    subject, asked, looker = query.subject, query.question, Looker(scene, judge)
    if asked.startswith(("how many", "count", "number of")) and subject.kinds and not subject.description:
        counts = {kind: sum(each > 0 for each in looker.individuals(kind)) for kind in subject.kinds}
        return f"I see {listed([kind.counted(count) for kind, count in counts.items()])}.", sum(
            counts.values()
        )
    if not (subject.kinds or subject.description):
        seen = Counter(thing.label for thing in scene.things if thing.is_sure and thing.label)
        return f"I see {tally(seen) if seen else 'no people, vehicles or animals'}.", seen.total()
    if not subject.description:
        claim = Claim(presence_question(subject.kinds[0]), subject.kinds, is_plain=True)
    elif asked.startswith(("is ", "are ")) and not (subject.role or subject.name):
        claim = read_claim(f"{asked.replace(IT, f'the {camera}').capitalize()}?")
    else:
        claim = read_claim(question_of(subject.description))
    text = said(looker.judge(claim))
    return "Possibly." if text in ("Yes.", "Probably.") and (subject.role or subject.name) else text, None
