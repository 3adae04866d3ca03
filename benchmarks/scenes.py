"""Makes the video that the live benchmarks send, as a 1080p camera would, from the six-visitors clip."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np

from gatepost.ops.demo import SIX_VISITORS
from gatepost.settings import load_settings
from vlm_engine.hub import cache_folder

FPS = 15
SOURCE_FPS = 10
CAMERA = "1080p15 H.264 with sensor noise, 4 Mbit/s, a keyframe every 2 s"
ENTRANCES_S = (6.0, 22.6, 50.3, 74.4)
"""Roughly when the first four visitors come in. The very frames are found from the pixels."""


@dataclass(frozen=True)
class Visits:
    path: Path
    entrances: list[int]
    """The number of the first frame that shows any part of each visitor."""


def six_visitors() -> Path:
    footage = load_settings().footage or Path(__file__).parents[2] / "shared" / "footage"
    clip = footage / SIX_VISITORS.name
    if not clip.is_file():
        sys.exit(f"Set GATEPOST_FOOTAGE to a folder that holds {SIX_VISITORS.name}, from {SIX_VISITORS.url}")
    return clip


def empty_room() -> Path:
    (frames,) = _excerpts([(0, 4)])
    return _encode_scene("empty-room", frames + frames[::-1])


def visits() -> Visits:
    """Each visitor walks in, and then out again backwards, so that many entrances fit in little time."""
    frames, entrances = [], []
    for excerpt in _excerpts([(at_s - 2, at_s + 3) for at_s in ENTRANCES_S]):
        way_in = excerpt[:1] * 2 * SOURCE_FPS + excerpt
        first = next(number for number, frame in enumerate(way_in) if _differs(frame, way_in[0]))
        entrances.append((len(frames) + first) * FPS // SOURCE_FPS)
        frames += way_in + way_in[::-1]
    return Visits(_encode_scene("visits", frames), entrances)


def _differs(frame: np.ndarray, empty: np.ndarray) -> bool:
    return (np.abs(frame.astype(np.int16) - empty).max(axis=2) > 50).mean() > 0.001


def _excerpts(spans_s: list[tuple[float, float]]) -> list[list[np.ndarray]]:
    excerpts: list[list[np.ndarray]] = [[] for _ in spans_s]
    with av.open(str(six_visitors())) as container:
        for frame in container.decode(video=0):
            if frame.time >= spans_s[-1][1]:
                break
            for excerpt, (start_s, end_s) in zip(excerpts, spans_s, strict=True):
                if start_s <= frame.time < end_s:
                    excerpt.append(frame.to_ndarray(format="rgb24"))
    return excerpts


def _encode_scene(name: str, frames: list[np.ndarray]) -> Path:
    """Encodes the frames as a video, which is cached because encoding is slow."""
    target = cache_folder() / "benchmarks" / f"{name}-{len(frames)}.mp4"
    if not target.is_file():
        print(f"Making {target}", file=sys.stderr)
        target.parent.mkdir(parents=True, exist_ok=True)
        draft, (height, width, _) = target.with_suffix(".draft.mp4"), frames[0].shape
        options = (
            f"-v error -y -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {SOURCE_FPS} -i - "
            f"-vf scale=1920:1080,format=yuv420p,fps={FPS},noise=c0s=6:c0f=t -c:v libx264 -preset superfast "
            f"-b:v 4M -maxrate 4M -bufsize 4M -bf 0 -g {2 * FPS} -sc_threshold 0"
        )
        subprocess.run(["ffmpeg", *options.split(), draft], input=b"".join(frames), check=True)
        draft.replace(target)
    return target
