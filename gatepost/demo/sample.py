"""Chooses the demo's video: the owner's, a local copy of the sample, a download, or a staged scene."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

import httpx

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Sample:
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


class DownloadError(Exception):
    pass


def choose_sample(video: Path | None, footage: Path | None, keep_in: Path, clip: PublishedClip) -> Sample:
    if video is not None:
        return Sample(video)
    if footage is not None and (footage / clip.name).is_file():
        return Sample(footage / clip.name, clip.credit)
    keep_in.mkdir(parents=True, exist_ok=True)
    try:
        return Sample(_download(clip, keep_in), clip.credit)
    except (httpx.HTTPError, DownloadError) as error:
        log.warning("The sample clip could not be downloaded (%s), so a scene is staged instead.", error)

    from gatepost.demo import staging  # Loads the video encoder, which no other route needs.

    return Sample(staging.stage_scene(keep_in / "staged-scene.mp4"), staging.CREDIT)


def _download(clip: PublishedClip, folder: Path) -> Path:
    target = folder / clip.name
    if target.is_file() and hashlib.sha256(target.read_bytes()).hexdigest() == clip.sha256:
        return target
    content = bytearray()
    with httpx.stream("GET", clip.url, follow_redirects=True, timeout=10) as response:
        if not response.is_success:
            raise DownloadError(f"the server answered {response.status_code}")
        for chunk in response.iter_bytes():
            content += chunk
            if len(content) > clip.size:
                raise DownloadError("it is longer than the published clip")
    if hashlib.sha256(content).hexdigest() != clip.sha256:
        raise DownloadError("its SHA-256 is not that of the published clip")
    # A write that is cut short fails the hash above next time, and is fetched again.
    target.write_bytes(content)
    return target
