"""A live camera played by hand: its segments, its reports, and rounds of the threads' work."""

import sqlite3
import time
from contextlib import closing
from datetime import timedelta
from fractions import Fraction

import av
import numpy as np

from agent.live.intake import Intake
from agent.live.running import Pace
from agent.live.scribe import Scribe
from agent.retention.policy import Retention
from agent.retention.upkeep import Upkeep
from camera.layout import Area, Layout
from camera.live.config import CameraConfig
from camera.live.reports import ActivityReport, LinkReport, SightReport
from camera.live.roster import Roster
from camera.recording.disk import mount_fault
from camera.recording.segments import NAME_TAG, segment_path, segment_paths, start_of
from tests.agent.fakes import START, activity
from tests.postgres import query

T0 = START.timestamp()
DAY_S = 86_400
PORCH = CameraConfig(name="Porch", url="rtsp://127.0.0.1:9/unused")
LEFT_HALF = Layout(privacy=(Area(name="garden", corners=((0, 0), (0.5, 0), (0.5, 1), (0, 1))),))
BRISK = Pace(heartbeat_s=0.02, upkeep_s=0.05, folder_poll_s=0.01, folder_settle_s=0)
NO_FLOOR = Retention(min_free_bytes=0)


def at(seconds):
    return START + timedelta(seconds=seconds)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def sql(site, statement):
    if url := getattr(site, "url", None):
        return query(url, statement)
    with closing(sqlite3.connect(site.data / "gatepost.db", isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def lose_database(site):
    if site.url:
        sql(site, "DROP OWNED BY CURRENT_USER")
    for file in site.data.glob("gatepost.db*"):
        file.unlink()


def all_stored(site):
    """As bytes: the database's files, or on PostgreSQL every row."""
    if not site.url:
        return b"".join(file.read_bytes() for file in site.data.glob("gatepost.db*"))
    tables = sql(site, "SELECT tablename FROM pg_tables WHERE schemaname = 'public' ORDER BY 1")
    return repr([(name, sql(site, f"SELECT * FROM {name}")) for (name,) in tables]).encode()


def visit(start_s, end_s, *, final=True, camera=PORCH, **looks):
    return ActivityReport(camera.key, activity(T0 + start_s, T0 + end_s, "person", **looks), final)


def write_segment(data, start_s, seconds=20, camera=PORCH):
    """Bright grey, at two frames a second, with a keyframe every four seconds."""
    assert mount_fault(data) is None
    path = segment_path(data, camera.key, T0 + start_s)
    path.parent.mkdir(parents=True, exist_ok=True)
    flags = {"movflags": "empty_moov+default_base_moof+frag_keyframe+skip_trailer"}
    with av.open(str(path), "w", format="mp4", container_options=flags) as container:
        container.metadata[NAME_TAG] = camera.name
        stream = container.add_stream("libx264", rate=2, options={"g": "8", "sc_threshold": "0", "bf": "0"})
        stream.width, stream.height = 64, 48
        for number in range(seconds * 2):
            frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), 200, np.uint8), format="rgb24")
            frame.pts, frame.time_base = number, Fraction(1, 2)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def pictures_in(path):
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def left_is_black(path):
    pictures = pictures_in(path)
    assert all(picture[:, -12:].max() > 40 for picture in pictures[-1:])
    return all(picture[:, :8].max() < 25 for picture in pictures)


class Rig:
    """One run of `serve`, without its threads. Dropping it is a `kill -9`."""

    def __init__(self, site, agent, *cameras):
        self.site, self.agent = site, agent
        for camera in cameras:
            Roster(site.data).put(camera)
        self.intake = Intake(lambda: None)
        self.scribe = Scribe(agent._site, self.intake, {}, heartbeat_s=0)

    def tell(self, *reports):
        for report in reports:
            self.intake.take(report)
        self.scribe.write()

    def run(self, since_s, until_s, sight="clear", camera=PORCH, **link):
        """Heartbeats, after which it is `until_s`. With no sight, perception is silent."""
        for now_s in range(since_s, until_s + 1, 2):
            state = {"is_online": True, "received_until_s": T0 + now_s} | link
            self.intake.take(LinkReport(camera.key, T0 + now_s, **state))
            if sight and now_s > since_s:
                self.intake.take(SightReport(camera.key, T0 + now_s - 2, T0 + now_s, sight, "all"))
        self.site.now = at(until_s)
        self.scribe.write()

    def record(self, *starts_s, camera=PORCH):
        self.upkeep()  # Marks the folder, as a first start does.
        return [write_segment(self.site.data, start_s, camera=camera) for start_s in starts_s]

    def upkeep(self, now_s=None, **retention):
        if now_s is not None:
            self.site.now = at(now_s)
        Upkeep(self.agent._site, Retention(**{"min_free_bytes": 0} | retention)).run()

    def kept(self):
        return [round(start_of(path) - T0) for path in segment_paths(self.site.data)]

    def gaps(self, **chosen):
        return [
            (gap.reason, gap.start.timestamp() - T0, gap.end.timestamp() - T0)
            for gap in self.agent.gaps(**chosen)
        ]

    def assert_files_match_rows(self):
        media = self.site.data / "media"
        named = {
            file for (file,) in sql(self.site, "SELECT file FROM pictures UNION SELECT file FROM segments")
        }
        found = [*media.glob("events/*/*/*.jpg"), *segment_paths(self.site.data)]
        assert {str(path.relative_to(media)) for path in found} == named
