"""Shows the owner a camera's pinned TLS certificates, and accepts one that has changed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import Field

from agent.errors import BadInput, StoreError
from agent.results import Result
from camera.live.config import CameraConfig
from camera.sources.certificates import PinStore, refresh_pins
from camera.sources.errors import SourceError
from camera.sources.stream import TIMEOUT_S

log = logging.getLogger(__name__)


class CameraCertificate(Result):
    address: str = Field(description="The host and port.")
    fingerprint: str = Field(description="The SHA-256 of the certificate that is trusted.")
    new_fingerprint: str | None = Field(description="Of a different one, which is refused until accepted.")


class CameraCertificates(Result):
    certificates: list[CameraCertificate]


class CertificateService:
    """Needs no database, and a running recorder follows what it writes."""

    def __init__(self, data: Path) -> None:
        self._data = data

    def pinned(self, camera: CameraConfig) -> CameraCertificates:
        """Lists the certificates as they were at the camera's last connection."""
        with _explained():
            pins = PinStore(self._data).of_camera(camera)
        found = [
            CameraCertificate(
                address=pin.address, fingerprint=pin.fingerprint, new_fingerprint=pin.new_fingerprint
            )
            for pin in pins
        ]
        return CameraCertificates(certificates=found)

    def changed(self, camera: CameraConfig) -> list[CameraCertificate]:
        """Lists those that wait for the owner. If the file is unreadable, the camera's fault says so."""
        try:
            return [each for each in self.pinned(camera).certificates if each.new_fingerprint]
        except StoreError as error:
            log.warning("The certificates of %s cannot be shown: %s", camera.name, error)
            return []

    def refresh(self, camera: CameraConfig) -> list[str]:
        """Connects to see the camera's present certificates. Returns a line for each port that is silent."""
        with _explained():
            return [str(failure) for failure in refresh_pins(PinStore(self._data), camera, TIMEOUT_S)]

    def trust(self, camera: CameraConfig, fingerprint: str) -> CameraCertificates:
        """Accepts only the certificate that the owner was shown, in case it has changed again since."""
        with _explained():
            if not PinStore(self._data).accept(camera, fingerprint):
                raise BadInput(f"that is not the fingerprint of the certificate that {camera.name} has now")
        return self.pinned(camera)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        raise StoreError(str(error)) from error
