"""One camera, as its owner set it up."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from camera.layout import Layout
from camera.names import camera_key

PHONE_URL = "phone:"


class CameraConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    url: str
    """Never holds a password, so it is safe to show."""
    substream_url: str | None = None
    """A smaller stream of the same picture, which is watched in place of the recorded one."""
    user: str | None = None
    password: str | None = Field(default=None, repr=False)
    """As the camera knows it, not percent-encoded."""
    transport: Literal["tcp", "udp"] = "tcp"
    record: Literal["continuous", "events"] = "continuous"
    audio: bool = False
    mask_recording: bool = False
    """Re-encode, so that the recording too lacks what the privacy masks cover."""
    layout: Layout = Layout()

    @field_validator("name")
    @classmethod
    def _is_not_empty(cls, name: str) -> str:
        if not name.strip():
            raise ValueError("the camera's name is empty")
        return name

    @property
    def key(self) -> str:
        return camera_key(self.name)

    @property
    def is_folder(self) -> bool:
        """A folder that files turn up in, which is imported from and not recorded."""
        return self.url.startswith("folder:")

    @property
    def folder(self) -> Path:
        """Of a camera that `is_folder`."""
        return Path(self.url.removeprefix("folder:"))

    @property
    def is_phone(self) -> bool:
        """A browser that sends its pictures to the dashboard."""
        return self.url == PHONE_URL
