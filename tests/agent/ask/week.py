"""A store with a seeded fortnight of four cameras, over a clock change, and a plain list of what it holds."""

import random
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from agent.db.cameras import add_span, ensure_camera
from agent.db.events import EventContents, put_contents
from agent.db.tables import EventRow, SpanState
from agent.query.calendar import Period
from agent.times import Span
from camera.config import CameraConfig, CameraRegistry
from camera.layout import Area, Layout, Line
from camera.types import Label, LineCrossing, TrackedObject, ZoneVisit
from tests.agent.fakes import FakeSite

CHICAGO = ZoneInfo("America/Chicago")


def local(text):
    """From "03-10 14:00", or "03-10" for its midnight."""
    return datetime.fromisoformat(f"2026-{text}").replace(tzinfo=CHICAGO).astimezone(UTC)


def period(start, end=None):
    """The `periods` of a filter, from times as `local` takes them. With no end, it runs to now."""
    return [Period(start=local(start), end=end and local(end), whole_days=" " not in start)]


FIRST, NOW = local("02-23"), local("03-11 15:30")  # A Monday, and a Wednesday. The clocks change on the 8th.
OUTAGE = Span(local("03-07 02:00"), local("03-07 02:35"))
LABELS = {
    "porch": ("person", "person", "cat"),
    "Driveway": ("car", "car", "truck", "person", "bicycle"),
    "back-yard": ("dog", "dog", "bird", "person"),
    "shop": ("person",),
}
SHOP = Layout(
    zones=(Area(name="stockroom", corners=((0, 0), (0.5, 0), (0.5, 1))),),
    lines=(Line(name="entrance", start=(0, 0.5), end=(1, 0.5)),),
)


@dataclass(frozen=True)
class Seen:
    event_id: int
    camera: str
    label: str
    start: datetime
    end: datetime
    in_stockroom: bool
    direction: str | None


def seed(folder, url):
    site, chance, seen = FakeSite(folder, CHICAGO, url), random.Random(7), []
    site.now = NOW
    with site.open() as agent, agent._database.write() as session:
        ids = {name: ensure_camera(session, name).id for name in LABELS}
        for name, key in ids.items():
            CameraRegistry(folder).put(
                CameraConfig(
                    name=name, url="rtsp://127.0.0.1:9/x", layout=SHOP if name == "shop" else Layout()
                )
            )
            add_span(session, key, SpanState.WATCHED, Span(FIRST, NOW))
        add_span(session, ids["back-yard"], SpanState.OFFLINE, OUTAGE)
        # No event spans a quarter hour, so none lies on the edge of a window.
        for slot in sorted(chance.sample(range((NOW - FIRST) // timedelta(minutes=15)), 900)):
            start, camera = (
                FIRST + timedelta(minutes=15 * slot, seconds=chance.randrange(60, 600)),
                chance.choice(list(LABELS)),
            )
            tracks = tuple(_track(chance, camera, 5 * n) for n in range(chance.choice((1, 1, 2))))
            end = start + timedelta(seconds=max(track.end_s for track in tracks))
            event = EventRow(
                camera_id=ids[camera], start_at=start, end_at=end, description="Seen.", described_by="tracks"
            )
            put_contents(session, event, EventContents(start, tracks, ()))
            for track in tracks:
                span = (start + timedelta(seconds=each) for each in (track.start_s, track.end_s))
                way = track.crossings[0].direction if track.crossings else None
                seen.append(Seen(event.id, camera, track.label, *span, bool(track.stays), way))
    return site, seen


def _track(chance, camera, start_s):
    end_s, is_shop = start_s + chance.randrange(10, 120), camera == "shop"
    stays = (ZoneVisit("stockroom", start_s + 1, start_s + 9),) * (is_shop and chance.random() < 0.4)
    crossings = (LineCrossing("entrance", start_s + 2, chance.choice(("in", "out"))),) * (
        is_shop and not stays
    )
    return TrackedObject(Label(chance.choice(LABELS[camera])), 0.9, start_s, end_s, (), (), stays, crossings)
