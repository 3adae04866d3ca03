"""A simulated live camera: its segments, its reports, and single rounds of the threads' work."""

import sqlite3
from contextlib import closing
from datetime import timedelta
from fractions import Fraction

import av
import numpy as np

from agent.ingest.live import LiveIntervals
from agent.ingest.live_writer import LiveWriter, ReportBuffer
from agent.retention.policy import RetentionLimits
from agent.retention.service import RetentionService
from camera.config import CameraConfig, CameraRegistry
from camera.layout import Area, Layout
from camera.recording.segments import NAME_TAG, mount_error, segment_path, segment_paths, start_of
from camera.types import AnalysisReport, ConnectionReport, EventReport
from tests.agent.fakes import START, make_event
from tests.support.postgres_server import query

T0 = START.timestamp()
DAY_S = 86_400
PORCH = CameraConfig(name="Porch", url="rtsp://127.0.0.1:9/unused")
LEFT_HALF = Layout(privacy=(Area(name="garden", corners=((0, 0), (0.5, 0), (0.5, 1), (0, 1))),))
FAST_INTERVALS = LiveIntervals(heartbeat_s=0.02, retention_s=0.05, folder_poll_s=0.01, folder_settle_s=0)
NO_MIN_FREE = RetentionLimits(min_free_bytes=0)


def at(seconds):
    return START + timedelta(seconds=seconds)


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
    """Returns all that is stored as bytes: the database's files, or on PostgreSQL every row."""
    if not site.url:
        return b"".join(file.read_bytes() for file in site.data.glob("gatepost.db*"))
    tables = sql(site, "SELECT tablename FROM pg_tables WHERE schemaname = 'public' ORDER BY 1")
    return repr([(name, sql(site, f"SELECT * FROM {name}")) for (name,) in tables]).encode()


def visit(start_s, end_s, *, final=True, camera=PORCH, **looks):
    return EventReport(camera.key, make_event(T0 + start_s, T0 + end_s, "person", **looks), final)


def write_segment(data, start_s, seconds=20, camera=PORCH):
    """Writes a bright grey segment at two frames a second, with a keyframe every four seconds."""
    assert mount_error(data) is None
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


def decode_frames(path):
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def left_is_black(path):
    frames = decode_frames(path)
    assert all(frame[:, -12:].max() > 40 for frame in frames[-1:])
    return all(frame[:, :8].max() < 25 for frame in frames)


class LiveRig:
    """One run of `serve`, without its threads. Dropping it simulates a `kill -9`."""

    def __init__(self, site, agent, *cameras):
        self.site, self.agent = site, agent
        for camera in cameras:
            CameraRegistry(site.data).put(camera)
        self.buffer = ReportBuffer(lambda: None)
        self.writer = LiveWriter(agent._ctx, self.buffer, {}, heartbeat_s=0)

    def report(self, *reports):
        for report in reports:
            self.buffer.add(report)
        self.writer.write()

    def run(self, since_s, until_s, sight="clear", camera=PORCH, **link):
        """Sends heartbeats, and sets the clock to `until_s`. With `sight=None`, perception sends nothing."""
        for now_s in range(since_s, until_s + 1, 2):
            state = {"is_online": True, "received_until_s": T0 + now_s} | link
            self.buffer.add(ConnectionReport(camera.key, T0 + now_s, **state))
            if sight and now_s > since_s:
                self.buffer.add(AnalysisReport(camera.key, T0 + now_s - 2, T0 + now_s, sight, "all"))
        self.site.now = at(until_s)
        self.writer.write()

    def record(self, *starts_s, camera=PORCH):
        self.run_retention()  # Marks the folder, as a first start does.
        return [write_segment(self.site.data, start_s, camera=camera) for start_s in starts_s]

    def run_retention(self, now_s=None, **retention):
        if now_s is not None:
            self.site.now = at(now_s)
        RetentionService(self.agent._ctx, lambda: RetentionLimits(**{"min_free_bytes": 0} | retention)).run()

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
