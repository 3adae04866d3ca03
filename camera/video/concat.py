"""Joins clips that follow one another into one clip."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from camera.video import mp4
from camera.video.clips import Clip, replacing
from camera.video.container import open_source
from camera.video.file import VideoFile
from camera.video.frame import Frame

log = logging.getLogger(__name__)

# File names give whole seconds, so files that seem to overlap by less than one do not repeat any footage.
ROUNDING_S = 1.0
_TICKS_PER_S = 90_000


@dataclass(frozen=True, slots=True)
class ClipPart:
    """A clip that Gatepost cut, and the span that it covers on a clock that all parts share."""

    path: Path
    start_s: float
    end_s: float


@dataclass(frozen=True, slots=True)
class _Placed:
    path: Path
    offset_s: float
    """Where it begins in the joined clip."""
    length_s: float
    """How long it is shown. It is cut if it is longer, and its last frame is held if it is shorter."""
    is_cut: bool = False


def join_clips(parts: Sequence[ClipPart], target: Path) -> Clip:
    """Writes it whole or not at all. Packets are copied if all parts are encoded alike."""
    placed = _place(parts)
    with replacing(target) as draft:
        if len({_encoding(part.path) for part in placed}) == 1:
            _copy(placed, draft)
        else:
            mp4.encode(_frames(placed), draft)
    start_s = min(part.start_s for part in parts)
    return Clip(start_s, round(start_s + placed[-1].offset_s + placed[-1].length_s, 6))


def _place(parts: Sequence[ClipPart]) -> list[_Placed]:
    first, *rest = sorted(parts, key=lambda part: (part.start_s, -part.end_s))
    placed, reached_s = [_Placed(first.path, 0.0, first.end_s - first.start_s)], first.end_s
    for part in rest:
        if part.end_s <= reached_s:
            continue
        last, offset_s = placed.pop(), part.start_s - first.start_s
        overlap_s = last.offset_s + last.length_s - offset_s
        if 0 < overlap_s <= ROUNDING_S:
            offset_s += overlap_s
        if offset_s > last.offset_s:
            placed.append(_Placed(last.path, last.offset_s, offset_s - last.offset_s, overlap_s > ROUNDING_S))
        placed.append(_Placed(part.path, offset_s, part.end_s - part.start_s))
        reached_s = part.end_s
    return placed


def _encoding(path: Path) -> tuple[bytes | None, int, int]:
    with open_source(path) as source:
        return source.stream.codec_context.extradata, source.stream.width, source.stream.height


def _copy(placed: Sequence[_Placed], target: Path) -> None:
    last_dts: int | None = None
    with mp4.create(target) as output:
        with open_source(placed[0].path) as source:
            stream = output.add_stream_from_template(source.stream, opaque=True)
        stream.time_base = time_base = Fraction(1, _TICKS_PER_S)
        for part in placed:
            with open_source(part.path) as source:
                scale, offset = source.tick_s * _TICKS_PER_S, round(part.offset_s * _TICKS_PER_S)
                for packet in source.packets(lambda: log.debug("Skipped an unreadable packet of a clip")):
                    pts, dts = (round((ticks or 0) * scale) for ticks in (packet.pts, packet.dts))
                    if part.is_cut and pts >= part.length_s * _TICKS_PER_S:
                        break
                    # Parts may reorder their frames by different amounts, and decoding times must still rise.
                    last_dts = dts + offset if last_dts is None else max(dts + offset, last_dts + 1)
                    packet.pts, packet.dts = max(pts + offset, last_dts), last_dts
                    packet.duration = round((packet.duration or 0) * scale)
                    packet.stream, packet.time_base = stream, time_base
                    output.mux(packet)


def _frames(placed: Sequence[_Placed]) -> Iterator[tuple[Frame, float]]:
    """Each frame, with the time at which it gives way."""
    for part in placed:
        with VideoFile(part.path) as video:
            frames = video.frames()
            shown = next(frames)
            for frame in frames:
                if frame.at_s >= part.length_s:
                    break
                yield shown, part.offset_s + frame.at_s
                shown = frame
            yield shown, part.offset_s + part.length_s
