"""Any span of recordings becomes one MP4 that plays."""

import resource

import av
import numpy as np
import psutil
import pytest
from playwright.sync_api import sync_playwright

from camera.layout import Layout
from camera.recording.export import ExportError, export_span, playable_start
from camera.recording.segments import is_being_written, read_segment, segment_paths
from camera.video import clips
from tests.camera.recording.fakes import NOON, PORCH, frames_of, numbers_in, segments_in
from tests.camera.recording.media import LEFT, RIGHT, loudness, with_tone
from tests.camera.video.media import TEN_SECONDS, number_of, write_video

WITH_AUDIO = PORCH.model_copy(update={"audio": True})


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out" / "span.mp4"


def pixels_of(path):
    return np.array([frame.rgb() for frame in frames_of(path)])


def codec_of(path):
    with av.open(str(path)) as container:
        return container.streams.video[0].codec_context.codec_tag


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_an_export_that_finds_no_room_leaves_nothing_there_or_open(record, tmp_path, target, share):
    segments = record(TEN_SECONDS["plain.mp4"](tmp_path / "plain.mp4"))
    span = segments[0].start_s, segments[-1].end_s
    export_span(segments, *span, whole := tmp_path / "whole.mp4")
    limits, num_open = resource.getrlimit(resource.RLIMIT_FSIZE), psutil.Process().num_fds()
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * whole.stat().st_size), limits[1]))
    try:
        with pytest.raises(ExportError, match="cannot be written"):
            export_span(segments, *span, target)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(target.parent.iterdir()) == []
    assert psutil.Process().num_fds() <= num_open


def test_the_room_that_was_taken_for_the_header_is_not_given_up(tmp_path):
    with clips.create_mp4(path := tmp_path / "clip.mp4") as output:
        path.write_bytes(bytes(1000))
        output.add_stream("aac")
        output.start_encoding()
        assert (path.read_bytes()[4:8], path.stat().st_size) == (b"ftyp", 1000)


@pytest.mark.parametrize("name", ["plain.mp4", "reordered.ts", "open_gop.mp4", "hev1.mp4"])
def test_a_span_across_cuts_is_copied_from_the_keyframe_before(record, tmp_path, target, name):
    video = TEN_SECONDS[name](tmp_path / name)
    segments = record(video)
    first_s = segments[0].start_s
    exported = export_span(segments, first_s + 1.55, first_s + 7.45, target)
    assert exported.start_s - first_s == pytest.approx(1, abs=0.002)
    assert 7.45 <= exported.end_s - first_s < 8.1
    assert exported.gaps == []
    frames = frames_of(target)[:65]
    assert [number_of(frame) for frame in frames] == list(range(10, 75))
    assert [frame.at_s for frame in frames] == pytest.approx(np.arange(65) / 10, abs=0.002)
    assert np.array_equal(pixels_of(target)[:65], pixels_of(video)[10:75])
    content = target.read_bytes()
    assert content.index(b"moov") < content.index(b"mdat") and b"moof" not in content
    assert playable_start(segments, first_s + 1.55) == exported.start_s
    assert export_span(segments, exported.start_s, first_s + 2, target).start_s == exported.start_s


def test_a_long_gop_starts_at_its_only_keyframe(record, tmp_path, target):
    segments = record(TEN_SECONDS["long_gop.mp4"](tmp_path / "a.mp4"))
    assert len(segments) == 1
    assert export_span(segments, NOON + 8, NOON + 9, target).start_s == NOON
    assert numbers_in(target) == list(range(90))


def test_h265_becomes_h264_only_for_a_browser(record, tmp_path, target):
    segments = record(TEN_SECONDS["hev1.mp4"](tmp_path / "a.mp4"))
    for for_browser, tag in ((False, "hvc1"), (True, "avc1")):
        export_span(segments, NOON, NOON + 11, target, for_browser=for_browser)
        assert (codec_of(target), numbers_in(target)) == (tag, list(range(100)))


@pytest.fixture
def mixed_segments(record, tmp_path):
    """Ten seconds with sound, a gap of five, then larger H.265 without."""
    record(with_tone(tmp_path / "a.mov", "pcm_alaw"), WITH_AUDIO)
    later = write_video(tmp_path / "b.mp4", range(100, 130), codec="libx265", size=(320, 192))
    return record(later, start_s=NOON + 15)


def test_gaps_and_changes_of_format_keep_every_frame_at_its_time(mixed_segments, target):
    exported = export_span(mixed_segments, NOON + 8, NOON + 60, target)
    resumed_s = mixed_segments[-1].start_s
    assert exported.gaps == [pytest.approx((NOON + 10, resumed_s), abs=0.01, rel=0)]
    frames = frames_of(target)
    assert [number_of(frame) for frame in frames] == list(range(80, 130))
    assert {frame.width for frame in frames} == {320}
    assert frames[20].at_s == pytest.approx(resumed_s - NOON - 8, abs=0.01)
    levels = loudness(target)
    assert len(levels) * 0.064 == pytest.approx(exported.end_s - exported.start_s, abs=0.2)
    assert np.median(levels[:28]) > 0.2 and levels[36:].max() < 0.01


def test_a_gap_of_days_is_shortened(record, tmp_path, target):
    video = write_video(tmp_path / "a.mp4", range(10))
    record(video)
    exported = export_span(record(video, start_s=NOON + 200_000), NOON, NOON + 300_000, target)
    assert exported.gaps == [(NOON + 1, NOON + 200_000)]
    assert [round(frame.at_s) for frame in frames_of(target)][9:11] == [1, 3601]


def test_spans_play_to_their_end_in_chromium(mixed_segments, tmp_path, program):
    export_span(mixed_segments, NOON + 1, NOON + 7, tmp_path / "copied.mp4", for_browser=True)
    export_span(mixed_segments, NOON + 8, NOON + 60, tmp_path / "encoded.mp4", for_browser=True)
    (tmp_path / "page.html").write_text("<video muted></video>")
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        page = playwright.chromium.launch(
            executable_path=program("chromium"), args=[only_loopback]
        ).new_page()
        page.goto((tmp_path / "page.html").as_uri())
        play = """(video, name) => new Promise((resolve, reject) => {
            setTimeout(() => reject(new Error("it did not end")), 40000);
            video.onerror = () => reject(new Error(video.error.message));
            video.onended = () => resolve([video.videoWidth, video.played.end(0)]);
            video.src = name;
            video.playbackRate = 8;
            video.play();
        })"""
        assert page.locator("video").evaluate(play, "copied.mp4") == pytest.approx([160, 6], abs=0.3)
        assert page.locator("video").evaluate(play, "encoded.mp4") == pytest.approx([320, 10.2], abs=0.3)


def test_masked_pixels_are_black(record, tmp_path, target):
    export_span(record(write_video(tmp_path / "a.mp4")), NOON, NOON + 10, target, privacy=(LEFT,))
    pixels = pixels_of(target)
    assert numbers_in(target) == list(range(100))
    assert pixels[:, 48:, :80].mean() < 2 and pixels[:, 50:, :78].max() < 24
    assert pixels[:, 50:, 82:].mean() > 100


def test_masks_are_applied_again_unless_the_same_ones_are_in_the_recording(record, tmp_path, target):
    masked = PORCH.model_copy(update={"mask_recording": True, "layout": Layout(privacy=(LEFT,))})
    [segment] = record(write_video(tmp_path / "a.mp4", range(20)), masked)
    export_span([segment], NOON, NOON + 2, target, privacy=(LEFT,))
    assert np.array_equal(pixels_of(target), pixels_of(segment.path))
    export_span([segment], NOON, NOON + 2, target, privacy=(RIGHT,))
    assert pixels_of(target)[:, 50:].mean() < 2


def test_the_segment_being_written_is_exported_too(record, tmp_path, data, target):
    seen = []

    def export_now(number):
        if number == 55:
            seen.extend(is_being_written(path) for path in segment_paths(data))
            export_span(segments_in(data), NOON + 2, NOON + 60, target)

    segments = record(write_video(tmp_path / "a.mp4"), before=export_now)
    assert seen == [False, True]
    assert not any(is_being_written(segment.path) for segment in segments)
    numbers = numbers_in(target)
    assert numbers == list(range(20, 20 + len(numbers))) and numbers[-1] >= 50


def test_lost_and_cut_segments_become_gaps(record, tmp_path, target):
    segments = record(write_video(tmp_path / "a.mp4"))
    segments[1].path.unlink()
    segments[2].path.write_bytes(segments[2].path.read_bytes()[: segments[2].size_bytes // 2])
    cut_s = read_segment(segments[2].path).end_s
    assert export_span(segments, NOON, NOON + 10, target).gaps == [(NOON + 3, NOON + 6), (cut_s, NOON + 9)]
    assert numbers_in(target) == [*range(30), *range(60, round((cut_s - NOON) * 10)), *range(90, 100)]


def test_a_refusal_leaves_everything_as_it_was(record, tmp_path, target):
    segments = record(write_video(tmp_path / "a.mp4", range(20)))
    target.parent.mkdir()
    target.write_text("mine")
    for start_s, end_s, path, cause in [
        (NOON + 50, NOON + 60, target, "no footage"),
        (NOON + 1, NOON, target, "must end after"),
        (NOON, NOON + 1, segments[0].path, "cannot replace a recording"),
        (NOON, NOON + 1, target / "below-a-file.mp4", "cannot be written"),
    ]:
        with pytest.raises(ExportError, match=cause):
            export_span(segments, start_s, end_s, path)
    assert [path.read_text() for path in target.parent.iterdir()] == ["mine"]
    assert read_segment(segments[0].path) == segments[0]
