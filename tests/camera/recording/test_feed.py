import stat
import threading
from itertools import count

import pytest

from camera.recording.feed import FeedIdle, FeedPacket, FeedServer, StreamStart, read_feed

START = StreamStart("h264", b"\0\0\1\x67", 160, 96, 4 / 3)


@pytest.fixture
def reader(feed):
    reader = read_feed(feed, "porch", threading.Event())
    yield reader
    reader.close()


def join(server, reader):
    """Publishes keyframes until the reader has one."""
    done = threading.Event()

    def publish():
        while not done.wait(0.01):
            server.publish("porch", START, FeedPacket(b"", -1, True))

    thread = threading.Thread(target=publish)
    thread.start()
    first = take(reader, 1)
    done.set()
    thread.join()
    return first


def take(reader, number):
    news = (item for item in reader if item not in (FeedIdle(), FeedPacket(b"", -1, True)))
    return [next(news) for _ in range(number)]


def test_a_reader_gets_its_own_camera_and_outlives_the_recorder(feed, reader):
    assert next(reader) == FeedIdle()
    for _ in range(2):
        with FeedServer(feed) as server:
            assert stat.S_IMODE(feed.stat().st_mode) == 0o600
            assert join(server, reader) == [START]
            packets = [FeedPacket(bytes(range(256)) * 3000, 1.5, True), FeedPacket(b"b", 1.6, False)]
            for packet in packets:
                server.publish("yard", START, FeedPacket(b"other", 0, True))
                server.publish("porch", START, packet)
            assert take(reader, 2) == packets


def test_a_break_waits_for_a_keyframe(feed, reader):
    with FeedServer(feed) as server:
        join(server, reader)
        again = StreamStart("hevc", b"", 320, 192)
        for packet in (FeedPacket(b"a", 1, False), FeedPacket(b"b", 2, True)):
            server.publish("porch", again, packet)
        assert take(reader, 2) == [again, FeedPacket(b"b", 2, True)]


def test_a_stuck_reader_holds_nothing_up_and_resumes_at_a_keyframe(feed, reader):
    with FeedServer(feed, max_backlog_bytes=1 << 20) as server:
        join(server, reader)
        for number in range(1000):
            server.publish("porch", START, FeedPacket(bytes(50_000), number, number % 10 == 0))
        server.publish("porch", START, FeedPacket(b"last", 1000, True))
        expected = 0
        for received in count():
            [item] = take(reader, 1)
            if item == START:
                [item] = take(reader, 1)
                assert item.is_keyframe
            else:
                assert item.at_s == expected
            expected = item.at_s + 1
            if item.data == b"last":
                assert received < 200
                return
