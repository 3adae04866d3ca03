"""Live video for a browser, from a scripted feed."""

import io

import av
import pytest

from camera.recording import writer
from camera.recording.feed import FeedIdle, FeedPacket, StreamStart
from tests.camera.recording.fakes import NOON
from tests.camera.video.media import write_video


def feed_of(video):
    """As the recorder sends it: Annex B, in decoding order."""
    with av.open(str(video)) as container:
        stream = container.streams.video[0]
        codec = stream.codec.canonical_name
        annex_b = av.BitStreamFilterContext(f"{codec}_mp4toannexb", stream)
        items = [StreamStart(codec, b"", stream.width, stream.height)]
        for packet in (
            each for read in container.demux(stream) if read.size for each in annex_b.filter(read)
        ):
            at_s, decode_s = (float(time * stream.time_base) for time in (packet.pts, packet.dts))
            items.append(FeedPacket(bytes(packet), NOON + at_s, packet.is_keyframe, at_s - decode_s))
    return items


@pytest.fixture
def restream(feed, monkeypatch):
    def restream(items):
        monkeypatch.setattr(writer, "read_feed", lambda *_: iter(items))
        return list(writer.restream(feed, "porch"))

    return restream


def frames_in(source):
    with av.open(source) as container:
        return [(frame.time, frame.to_ndarray().tobytes()) for frame in container.decode(video=0)]


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_the_same_frames_come_in_order_and_in_small_pieces(restream, tmp_path, codec):
    items = feed_of(video := write_video(tmp_path / "a.mp4", codec=codec, x264="bframes=2"))
    assert any(item.delay_s for item in items[1:])
    chunks = restream(items)
    times, frames = zip(*frames_in(io.BytesIO(b"".join(chunks))), strict=True)
    sent = [frame for _, frame in frames_in(str(video))]
    assert len(chunks) > len(sent) / 4
    assert (frames[:80], len(frames) > len(sent) - 5) == (tuple(sent[:80]), True)
    assert [at_s - times[0] for at_s in times[:80]] == pytest.approx([n / 10 for n in range(80)], abs=0.01)


def test_it_ends_where_the_stream_breaks(restream, tmp_path):
    items = feed_of(write_video(tmp_path / "a.mp4"))
    assert restream([*items[:30], *items]) == restream(items[:30])


def test_it_waits_through_short_silences_and_gives_up_on_a_long_one(restream, tmp_path):
    items, pause = feed_of(write_video(tmp_path / "a.mp4")), [FeedIdle()] * writer.RESTREAM_TIMEOUT_S
    assert b"".join(restream([*pause, *items[:30], *pause, *items[30:]])) == b"".join(restream(items))
    assert restream([*pause, FeedIdle(), *items]) == [b""] * writer.RESTREAM_TIMEOUT_S
