"""Pins each camera's TLS certificate at the first connection, and refuses a different one later.

Most cameras sign their own certificates, so no authority has verified them. The check runs inside the TLS
handshake of the connection that will carry the password, before anything is sent on it.

A certificate from a public authority is renewed every few weeks. So one that is valid for the camera's host
name may be replaced by another that is valid too, without asking the owner.
"""

import hashlib
import ipaddress
import logging
import shlex
import socket
import ssl
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

import httpx2
from pydantic import BaseModel, ConfigDict, ValidationError

from camera.config import CameraConfig, CameraRegistry
from camera.errors import CameraConfigError, SourceError, no_answer_error, unreachable_error
from common.json_file import JsonFile

log = logging.getLogger(__name__)

FILE_NAME = "camera-certificates.json"
_SIGNATURE_TIMEOUT_S = 3.0


def connection_error(place: str, error: OSError, timeout_s: float) -> SourceError:
    if isinstance(error, TimeoutError):
        return no_answer_error(place, timeout_s)
    if isinstance(error, ssl.SSLError):
        return SourceError("unsupported", f"{place} does not offer an encrypted connection; check the port")
    return unreachable_error(place, str(error.strerror).lower())


class CertificatePin(BaseModel):
    """The certificate that is trusted at one address.

    Fingerprints are SHA-256, written as browsers and `openssl x509 -fingerprint` show them.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    host: str
    port: int
    fingerprint: str
    new_fingerprint: str | None = None
    """A different certificate that was last seen there. It is refused until the owner accepts it."""
    is_ca_signed: bool | None = None
    """Whether a public authority signed the pinned certificate. None until that has been checked."""

    @property
    def address(self) -> str:
        return _address(self.host, self.port)


class _PinFile(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1] = 1
    certificates: tuple[CertificatePin, ...]


_Pins = dict[str, CertificatePin]


class PinStore:
    """The pins, by host and port, in one file that any process may read or change."""

    def __init__(self, data: Path | None = None, *, read_only: bool = False) -> None:
        """With `read_only`, changes last only as long as this object. Without `data`, it starts empty."""
        self._data, self._is_read_only = data, read_only
        self._lock = threading.Lock()
        self._last_read: _Pins | None = None if data else {}
        self._unsaved: _Pins = {}

    def of_camera(self, camera: CameraConfig) -> list[CertificatePin]:
        """Returns the pins of every port on the camera's hosts."""
        if not (hosts := _hosts(camera)):
            return []
        with self._lock:
            return [pin for pin in self._read().values() if pin.host in hosts]

    def observe(
        self, host: str, port: int, fingerprint: str, check_signature: Callable[[], bool | None]
    ) -> CertificatePin:
        """Pins the first certificate seen at an address, or a renewal. Any other is recorded as refused.

        `check_signature` returns whether a public authority signed it, and is called only when that matters.
        """
        address = _address(host, port)
        first = CertificatePin(host=host, port=port, fingerprint=fingerprint)
        with self._lock:
            known = self._read().get(address, first)
        # The signature matters for a pin that was never checked, and for what may be a renewal.
        matters = known.is_ca_signed is None if known.fingerprint == fingerprint else known.is_ca_signed
        is_ca_signed = check_signature() if matters else None

        def change(pins: _Pins) -> _Pins:
            pin = pins.get(address, first)
            if pin.fingerprint == fingerprint:
                pin = first.model_copy(update={"is_ca_signed": is_ca_signed if matters else pin.is_ca_signed})
            elif pin.is_ca_signed and is_ca_signed:
                pin = first.model_copy(update={"is_ca_signed": True})
            else:
                pin = pin.model_copy(update={"new_fingerprint": fingerprint})
            return pins | {address: pin}

        return self._update(change)[address]

    def accept(self, camera: CameraConfig, fingerprint: str) -> bool:
        """Pins the camera's refused certificate with that fingerprint. Returns whether there was one."""
        hosts, wanted = _hosts(camera), fingerprint.replace(":", "").strip().upper()

        def change(pins: _Pins) -> _Pins:
            return pins | {
                address: CertificatePin(host=pin.host, port=pin.port, fingerprint=new)
                for address, pin in pins.items()
                if pin.host in hosts and (new := pin.new_fingerprint) and new.replace(":", "") == wanted
            }

        pins = self._update(change, must_save=True).values()
        return any(pin.host in hosts and pin.fingerprint.replace(":", "") == wanted for pin in pins)

    def forget_unused(self) -> None:
        """Drops the pins of hosts that no camera uses, so that a new camera can take such an address."""
        if self._data is None:
            return
        try:
            hosts = {host for camera in CameraRegistry(self._data).cameras() for host in _hosts(camera)}
            self._update(lambda pins: {address: pin for address, pin in pins.items() if pin.host in hosts})
        except (CameraConfigError, SourceError) as error:
            log.warning("The certificates of removed cameras are kept for now, because %s", error)

    def _update(self, change: Callable[[_Pins], _Pins], *, must_save: bool = False) -> _Pins:
        """Applies and saves a change. On a full disk it stays in memory until a later connection."""
        with self._lock:
            before = self._read()
            after = change(before)
            if self._data is None or self._is_read_only:
                self._last_read = after
            elif after != before or self._unsaved:
                file = JsonFile(self._data / FILE_NAME, _PinFile, OSError)
                try:
                    with file.locked():
                        after = change(self._read())
                        file.write(_PinFile(certificates=tuple(after.values())))
                    self._last_read, self._unsaved = after, {}
                except OSError as error:
                    if must_save:
                        raise SourceError("certificate", str(error)) from error
                    if after != self._unsaved:
                        log.warning("A camera's certificate is not saved: %s", error)
                    self._unsaved = after
            return after

    def _read(self) -> _Pins:
        """Returns the pins. If the file is damaged, it returns those last read, or else raises."""
        if self._data is None or (self._is_read_only and self._last_read is not None):
            return self._last_read or {}
        path = self._data / FILE_NAME
        try:
            stored = _PinFile.model_validate_json(path.read_text("utf-8-sig")).certificates
            self._last_read = {pin.address: pin for pin in stored}
        except FileNotFoundError:
            self._last_read = {}
        except (OSError, UnicodeError, ValidationError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is damaged"
            if self._last_read is None:
                raise SourceError(
                    "certificate",
                    f"the camera's certificate cannot be checked, because {path} cannot be read ({cause}); "
                    "restore that file, or delete it to trust the certificates that the cameras have now",
                ) from error
            log.warning("Using the camera certificates last read, as %s cannot be read (%s)", path, cause)
        return self._unsaved | self._last_read


@dataclass(frozen=True, slots=True)
class CertificateChecker:
    """Makes one camera's connections, and checks the certificate of each."""

    pins: PinStore
    camera_name: str

    def _context(self, host: str) -> ssl.SSLContext:
        """Returns a context whose handshake raises `SourceError` unless the certificate is the pinned one."""
        context = _PinningContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        # Cameras keep old firmware for years, and Python's default list has none of their ciphers.
        context.set_ciphers("DEFAULT:@SECLEVEL=0")
        context.minimum_version = ssl.TLSVersion.MINIMUM_SUPPORTED
        context.check = lambda port, certificate: self._check(host, port, certificate)
        return context

    def http_client(self, host: str, timeout_s: float) -> httpx2.Client:
        """Returns a client that checks the certificate, and uses neither a proxy nor compression."""
        headers = {"Accept-Encoding": "identity"}
        return httpx2.Client(trust_env=False, verify=self._context(host), timeout=timeout_s, headers=headers)

    def connect(self, host: str, port: int, timeout_s: float) -> ssl.SSLSocket:
        """Opens a checked TLS connection. Raises `SourceError` or `OSError`."""
        with socket.create_connection((host, port), timeout_s) as plain:
            return self._context(host).wrap_socket(plain, server_hostname=host)

    def _check(self, host: str, port: int, certificate: bytes | None) -> None:
        if not certificate:
            raise SourceError("certificate", f"{_address(host, port)} has no certificate")
        fingerprint = hashlib.sha256(certificate).digest().hex(":").upper()
        pin = self.pins.observe(host, port, fingerprint, lambda: _is_ca_signed(host, port, certificate))
        if pin.new_fingerprint:
            raise SourceError(
                "certificate",
                f"the certificate of {pin.address} has changed, so the password was not sent. If you reset, "
                "updated or replaced the camera, accept the new certificate with "
                f"`gatepost camera trust {shlex.quote(self.camera_name)}` or on the camera's page",
            )


class _PinningContext(ssl.SSLContext):
    check: Callable[[int, bytes | None], None]

    def wrap_socket(self, *args: Any, **kwargs: Any) -> ssl.SSLSocket:
        connection = super().wrap_socket(*args, **kwargs)
        try:
            self.check(connection.getpeername()[1], connection.getpeercert(binary_form=True))
        except BaseException:
            connection.close()
            raise
        return connection


def refresh_pins(pins: PinStore, camera: CameraConfig, timeout_s: float) -> list[SourceError]:
    """Checks the camera's current certificates without logging in. Returns the connection failures."""
    failures = []
    for pin in pins.of_camera(camera):
        try:
            CertificateChecker(pins, camera.name).connect(pin.host, pin.port, timeout_s).close()
        except OSError as error:
            failures.append(connection_error(pin.address, error, timeout_s))
        except SourceError as error:
            log.debug("The refused certificate is now recorded: %s", error)
    return failures


def _is_ca_signed(host: str, port: int, certificate: bytes) -> bool | None:
    """Whether a public authority signed it for that host name, or None if the check was inconclusive.

    OpenSSL verifies only during a handshake, so this makes a second connection, on which nothing is sent.
    """
    if _is_ip_address(host):
        return False
    try:
        with (
            socket.create_connection((host, port), _SIGNATURE_TIMEOUT_S) as plain,
            httpx2.create_ssl_context().wrap_socket(plain, server_hostname=host) as verified,
        ):
            return True if verified.getpeercert(binary_form=True) == certificate else None
    except OSError as error:
        log.debug("No public authority signed the certificate of %s: %s", _address(host, port), error)
        # A camera that takes one connection at a time would otherwise make each later one wait too.
        return False if isinstance(error, ssl.SSLError | TimeoutError) else None


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _hosts(camera: CameraConfig) -> set[str]:
    urls = (url for url in (camera.url, camera.substream_url) if url and "://" in url)
    return {host for url in urls if (host := urlsplit(url).hostname)}


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
