"""Cuts a clip by copying packets, which is quick and loses no quality."""

import logging
from itertools import dropwhile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from camera.video import mp4
from camera.video.container import Source, open_source
from camera.video.decoder import Decoder
from camera.video.survey import Index, survey

log = logging.getLogger(__name__)

# A copy must start at a keyframe. With more unwanted video than this, it is better to re-encode.
_MAX_EXTRA_S = 5.0


def copy_span(path: Path, start_s: float, end_s: float, target: Path) -> tuple[float, float] | None:
    """Returns the span written, or None where a copy would not play everywhere or would be wasteful."""
    index = survey(path).index
    if index is None:
        return None
    with open_source(path) as source:
        first_pts = _first_pts_if_playable(source)
        if first_pts is None:
            return None
        tick_s = source.tick_s
        start_pts, end_pts = (first_pts + at_s / tick_s for at_s in (start_s, end_s))
        if start_pts > index.pts.max():
            return None
        pts = _packets_for(index, round(start_pts), end_pts)
        later = index.pts[index.pts > pts.max()]
        until_pts = int(later.min() if len(later) else pts.max() + max(1, round(source.step_s / tick_s)))
        from_s, until_s = (round((int(ticks) - first_pts) * tick_s, 6) for ticks in (pts[0], until_pts))
        is_whole = pts[0] == pts.min() and 0 <= from_s <= start_s + tick_s
        if not is_whole or max(start_s - from_s, until_s - end_s) > _MAX_EXTRA_S:
            return None
        return (from_s, until_s) if _write(source, pts, until_pts, target) else None


def _first_pts_if_playable(source: Source) -> int | None:
    stream = source.stream
    # yuvj420p is yuv420p at full range. H.264 in AVI is framed in another way than in MP4.
    if stream.name != "h264" or stream.pix_fmt not in ("yuv420p", "yuvj420p") or source.format == "avi":
        return None
    decoder = Decoder(source)
    first = next(decoder.frames(), None)
    if first is None or first.is_transformed:
        return None
    return decoder.first_pts


def _packets_for(index: Index, start_pts: int, end_pts: float) -> NDArray[np.int64]:
    """From the keyframe before the start, until the end is passed and no reordered frame is outstanding."""
    pts = index.pts[index.keyframe_before(start_pts) :]
    latest = np.maximum.accumulate(pts)
    earliest_to_come = np.minimum.accumulate(pts[::-1])[::-1][1:]
    stops = np.flatnonzero((earliest_to_come >= end_pts) & (earliest_to_come > latest[:-1]))
    return pts[: stops[0] + 1] if len(stops) else pts


def _write(source: Source, pts: NDArray[np.int64], until_pts: int, target: Path) -> bool:
    shown = np.sort(pts) - pts[0]
    ranks = np.searchsorted(shown, pts - pts[0])
    durations = np.diff(shown, append=until_pts - pts[0])
    # Matroska stores no decoding times, so they are made: presentation times, delayed enough for reordering.
    delay = int((np.arange(len(pts)) - ranks).max())
    dts = np.concatenate([np.arange(-delay, 0) * durations[0], shown])
    source.container.seek(int(pts[0]), stream=source.stream)
    packets = source.packets(lambda: log.debug("Skipped an unreadable packet of %s", source.path))
    with mp4.create(target) as output:
        stream = output.add_stream_from_template(source.stream, opaque=True)
        for position, packet in enumerate(dropwhile(lambda packet: packet.pts != pts[0], packets)):
            if packet.pts != pts[position]:
                break
            packet.pts, packet.dts = int(shown[ranks[position]]), int(dts[position])
            packet.duration = int(durations[ranks[position]])
            packet.stream = stream
            output.mux(packet)
            if position == len(pts) - 1:
                return True
    return False
