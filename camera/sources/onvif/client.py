"""Calls one camera's ONVIF services. The library reads and writes the SOAP; connections are made here."""

import logging
import time
from copy import copy
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, Literal

import httpx
from onvif import CacheMode, ONVIFOperationException

from camera.sources import errors
from camera.sources.address import Address
from camera.sources.certificates import CertificateChecker
from camera.sources.errors import SourceError

# Below this level zeep logs every message whole, and a stream's address may hold the password.
logging.getLogger("zeep").setLevel(logging.INFO)

_MAX_REPLY_BYTES = 8 << 20
_REFUSALS = ("notauthorized", "not authorized", "unauthorized", "failedauthentication")
# The login goes in the SOAP message as a token or, for some cameras, in HTTP as a digest.
_Login = Literal["none", "token", "digest"]


@cache
def _template(service: Any) -> Any:
    """Parses a service's WSDL once, since that is slow and the recorder retries a camera that is off."""
    # The library makes a token only if it is given some login.
    unused = {"host": "", "port": 0, "username": "unused", "password": "unused"}
    operator = service(**unused, cache=CacheMode.NONE, apply_patch=False).operator
    operator.client.transport.session.close()
    return operator


class OnvifClient:
    def __init__(self, address: Address, timeout_s: float, checker: CertificateChecker) -> None:
        self._address, self._timeout_s = address, timeout_s
        self._http = httpx.Client(
            trust_env=False,
            verify=checker.context(address.host),
            timeout=timeout_s,
            headers={"Accept-Encoding": "identity"},
        )
        self._logins: list[_Login] = ["token", "digest"] if address.user and address.password else ["none"]
        self._login: _Login = "none"
        self._offers_digest = False
        self._clock = datetime.now(UTC), time.monotonic()
        self._services: dict[tuple[Any, str], tuple[Any, Any]] = {}

    def close(self) -> None:
        self._http.close()

    def set_camera_time(self, now: datetime) -> None:
        """A camera refuses a token dated more than a few seconds from its own clock, which is often wrong."""
        self._clock = now, time.monotonic()

    def call(self, service: Any, url: str, operation: str, *, log_in: bool = True, **arguments: Any) -> Any:
        """Calls an operation of one of the library's service classes. Raises `SourceError`."""
        logins: list[_Login] = self._logins if log_in else ["none"]
        for login in logins:
            try:
                result = self._call(service, url, operation, login, arguments)
            except ONVIFOperationException as error:
                failure = self._explain(error.original_exception)
            else:
                self._logins = sorted(self._logins, key=lambda other: other != login)
                return result
            if failure.kind != "password":
                raise failure
        if len(logins) > 1:  # Cameras lock an account after a few failures, so later calls try only one way.
            self._logins = ["digest" if self._offers_digest else "token"]
        raise failure

    def _call(self, service: Any, url: str, operation: str, login: _Login, arguments: dict[str, Any]) -> Any:
        if (service, url) not in self._services:
            self._services[service, url] = self._new_operator(service, url)
        operator, token = self._services[service, url]
        self._login, operator.client.wsse = login, token if login == "token" else None
        if login == "token":
            token.created = self._clock[0] + timedelta(seconds=time.monotonic() - self._clock[1])
        return operator.call(operation, **arguments)

    def _new_operator(self, service: Any, url: str) -> tuple[Any, Any]:
        """The library's caller for a service at `url`, and its login token. Only the WSDL is shared."""
        operator = copy(_template(service))
        client = operator.client = copy(operator.client)
        client.transport, token = copy(client.transport), copy(client.wsse)
        client.transport.post = self._post
        token.username, token.password = self._address.user, self._address.password
        operator.service = client.create_service(operator.service._binding.name.text, url)
        return operator, token

    def _post(self, url: str, message: bytes, headers: dict[str, str]) -> httpx.Response:
        """Stands in for zeep's own, which loses the status of a refusal that has an HTML body."""
        # Made afresh, because one that remembers a challenge sends a wrong password twice.
        digest = httpx.DigestAuth(self._address.user or "", self._address.password or "")
        auth = digest if self._login == "digest" else None
        with self._http.stream("POST", url, content=message, headers=headers, auth=auth) as reply:
            if reply.status_code in (401, 403):
                self._offers_digest |= "digest " in reply.headers.get("WWW-Authenticate", "").lower()
                raise self._refusal()
            body = bytearray()
            for chunk in reply.iter_bytes():
                body += chunk
                if len(body) > _MAX_REPLY_BYTES:
                    raise self._not_onvif()
        kind = {"Content-Type": reply.headers.get("Content-Type", "text/xml")}
        return httpx.Response(reply.status_code, headers=kind, content=bytes(body))

    def _explain(self, cause: Exception) -> SourceError:
        if isinstance(cause, SourceError):
            return SourceError(cause.kind, str(cause))
        if isinstance(cause, httpx.TimeoutException):
            return errors.no_answer(self._address.place, self._timeout_s)
        if isinstance(cause, httpx.TransportError):
            return errors.unreachable(self._address.place, "no ONVIF service answers on that port")
        codes = [getattr(cause, "code", ""), *(getattr(cause, "subcodes", None) or ())]
        said = " ".join(map(str, [cause, *codes])).lower()
        return self._refusal() if any(word in said for word in _REFUSALS) else self._not_onvif()

    def _refusal(self) -> SourceError:
        return errors.refused_login(self._address.place, has_password=self._address.password is not None)

    def _not_onvif(self) -> SourceError:
        place = self._address.place
        return SourceError("path", f"{place} answered, but not as an ONVIF camera; check the port")
