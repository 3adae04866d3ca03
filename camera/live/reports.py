"""What the recorder and perception tell the server. Each names its camera by key."""

from dataclasses import dataclass
from typing import Literal

from camera.activity import Activity

HEARTBEAT_S = 2.0


@dataclass(frozen=True, slots=True)
class LinkReport:
    """From the recorder, every heartbeat and at each change."""

    camera: str
    at_s: float
    is_online: bool
    received_until_s: float | None
    """The time of the newest packet, if any has come since the recorder started."""
    fault: str | None = None
    """Why it is offline, in one line that holds no password."""
    recording_fault: str | None = None
    """Why nothing is being written, such as a full disk. Watching goes on."""


@dataclass(frozen=True, slots=True)
class SightReport:
    """From perception, every heartbeat while frames come. It says what was seen between the two times."""

    camera: str
    since_s: float
    until_s: float
    sight: Literal["clear", "frozen", "covered", "unanalysed"]
    """A fault takes a while to be sure of, so its first report reaches back over time reported clear."""
    decoding: Literal["all", "keyframes"]
    fault: str | None = None
    """Why it is unanalysed, or which fallback is in use."""
    is_overloaded: bool = False
    """The machine has lately been too slow for this camera, so frames or stretches of time are skipped."""


@dataclass(frozen=True, slots=True)
class ActivityReport:
    """A camera has at most one open event. A report replaces it or opens one, and a final one closes it."""

    camera: str
    activity: Activity
    is_final: bool


Report = LinkReport | SightReport | ActivityReport
