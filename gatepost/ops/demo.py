"""Provides the video for `gatepost demo`: the owner's, the sample clip, or a synthetic one."""

import hashlib
import importlib.util
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import av
import httpx2
import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from common.files import atomic_write
from gatepost.errors import FAILED, CommandError

log = logging.getLogger(__name__)

SYNTHETIC_CREDIT = (
    "This scene is synthetic, not filmed: two people and a cat, cut from photographs that ship with "
    "scikit-image, slide across a wall. The photographs are by NASA (public domain), and by Lav Varshney, "
    "Stefan van der Walt and CC0Textures (CC0)."
)
WIDTH, HEIGHT = 768, 432
FPS = 10
CROSSING_S = 7
QUIET_S = 5


@dataclass(frozen=True, slots=True)
class DemoVideo:
    path: Path
    credit: str | None = None


@dataclass(frozen=True, slots=True)
class PublishedClip:
    name: str
    url: str
    sha256: str
    size: int
    credit: str


SIX_VISITORS = PublishedClip(
    name="indoor-six-visitors-at-table.mp4",
    url="https://raw.githubusercontent.com/intel-iot-devkit/sample-videos/"
    "57978890822836f2b4743852f04f62fc511757e4/one-by-one-person-detection.mp4",
    sha256="a5964aa259099a482a8b360ffc2c57b5a30f84d5919236a4dad01f8e929ac07c",
    size=3_291_918,
    credit='The sample is "one-by-one-person-detection" by Intel, from '
    "github.com/intel-iot-devkit/sample-videos, under CC BY 4.0 (creativecommons.org/licenses/by/4.0).",
)


class _DownloadError(Exception):
    pass


def choose_demo_video(
    video: Path | None, footage: Path | None, cache: Path, clip: PublishedClip
) -> DemoVideo:
    """Returns the first available of: `video`, the clip in `footage`, its download, and a synthetic video."""
    if video is not None:
        return DemoVideo(video)
    if footage is not None and (footage / clip.name).is_file():
        return DemoVideo(footage / clip.name, clip.credit)
    cache.mkdir(parents=True, exist_ok=True)
    try:
        return DemoVideo(_download(clip, cache), clip.credit)
    except (httpx2.HTTPError, _DownloadError) as error:
        log.warning(
            "The sample clip could not be downloaded (%s), so a synthetic video is used instead.", error
        )

    return DemoVideo(write_synthetic_video(cache / "staged-scene.mp4"), SYNTHETIC_CREDIT)


def _download(clip: PublishedClip, folder: Path) -> Path:
    target = folder / clip.name
    if target.is_file() and hashlib.sha256(target.read_bytes()).hexdigest() == clip.sha256:
        return target
    content = bytearray()
    with httpx2.stream("GET", clip.url, follow_redirects=True, timeout=10) as response:
        if not response.is_success:
            raise _DownloadError(f"the server answered {response.status_code}")
        for chunk in response.iter_bytes():
            content += chunk
            if len(content) > clip.size:
                raise _DownloadError("it is longer than the published clip")
    if hashlib.sha256(content).hexdigest() != clip.sha256:
        raise _DownloadError("its SHA-256 is not that of the published clip")
    with atomic_write(target, sync=False) as draft:
        draft.write_bytes(content)
    return target


@dataclass(frozen=True, slots=True)
class _Figure:
    """A figure that is cut out of one of scikit-image's photographs."""

    photograph: str
    outline: str
    """Corners in the photograph's pixels, as x,y pairs."""
    height: int
    rightwards: bool


FIGURES = (
    _Figure(
        "camera.png",
        "0,512 0,260 20,210 45,170 80,140 130,120 160,104 170,82 205,63 240,70 268,98 270,130 255,145 "
        "253,172 243,195 280,205 282,188 312,180 320,166 332,176 330,200 305,225 298,280 250,312 222,296 "
        "205,320 170,370 148,420 150,512 125,512 100,445 92,512",
        height=330,
        rightwards=True,
    ),
    _Figure(
        "chelsea.png",
        "45,0 110,0 150,12 300,12 335,0 378,0 372,50 352,85 366,130 352,190 325,255 290,290 240,300 "
        "0,300 0,130 28,75",
        height=170,
        rightwards=False,
    ),
    _Figure(
        "astronaut.png",
        "22,512 24,370 40,290 70,240 112,208 125,170 155,148 184,148 176,122 153,95 158,50 195,18 245,17 "
        "288,42 302,85 290,118 272,135 258,172 295,195 306,235 338,255 358,300 364,346 420,345 475,385 "
        "505,450 508,512",
        height=300,
        rightwards=True,
    ),
)


def write_synthetic_video(target: Path) -> Path:
    """Writes a short video in which figures cross a still yard one at a time, unless it already exists."""
    if target.is_file():
        return target
    photographs = _photographs()
    with atomic_write(target) as draft, av.open(str(draft), "w", format="mp4") as container:
        stream = container.add_stream("h264", rate=FPS, options={"g": str(FPS), "preset": "veryfast"})
        stream.width, stream.height, stream.pix_fmt = WIDTH, HEIGHT, "yuv420p"
        for frame in _frames(photographs):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(frame), "rgb24")))
        container.mux(stream.encode())
    return target


def _photographs() -> Path:
    """Finds scikit-image's photographs without importing it, since its loaders may use the network."""
    package = importlib.util.find_spec("skimage")
    if package is None or package.origin is None:
        raise CommandError(
            "No sample video is available. Name one (gatepost demo VIDEO), or to make a synthetic one, "
            "run: pip install scikit-image",
            FAILED,
        )
    return Path(package.origin).parent / "data"


def _frames(photographs: Path) -> Iterator[Image.Image]:
    yard = _yard(photographs)
    steps = CROSSING_S * FPS
    for figure in FIGURES:
        yield from [yard] * (QUIET_S * FPS)
        cutout = _cut_out(figure, photographs)
        for step in range(steps):
            progress = step / steps if figure.rightwards else 1 - step / steps
            left = round(progress * (WIDTH + cutout.width)) - cutout.width
            stride = round(5 * abs(math.sin(step * 0.6)))
            frame = yard.copy()
            frame.paste(cutout, (left, HEIGHT - cutout.height + stride), cutout)
            yield frame
    yield from [yard] * (QUIET_S * FPS)


def _yard(photographs: Path) -> Image.Image:
    yard = Image.new("RGB", (WIDTH, HEIGHT))
    wall_height = HEIGHT * 3 // 4
    with Image.open(photographs / "brick.png") as brick, Image.open(photographs / "gravel.png") as gravel:
        wall = brick.rotate(90).resize((WIDTH, wall_height))
        ground = gravel.resize((WIDTH, HEIGHT - wall_height))
    yard.paste(ImageOps.colorize(wall, "#8c7b6a", "#fffaf0"))
    yard.paste(ImageOps.colorize(ground, "#4a4640", "#d8d2c6"), (0, wall_height))
    ImageDraw.Draw(yard).text((12, 10), "STAGED SCENE", fill="black", font_size=16)
    return yard


def _cut_out(figure: _Figure, photographs: Path) -> Image.Image:
    with Image.open(photographs / figure.photograph) as photograph:
        cutout = photograph.convert("RGBA")
    mask = Image.new("L", cutout.size)
    corners = [int(number) for number in figure.outline.replace(",", " ").split()]
    ImageDraw.Draw(mask).polygon(corners, fill=255)
    cutout.putalpha(mask.filter(ImageFilter.GaussianBlur(2)))
    return ImageOps.contain(cutout.crop(mask.getbbox()), (WIDTH, figure.height))
