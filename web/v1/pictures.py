"""Gets a request's pictures. An address is fetched only from a host that the owner has listed."""

import base64
import binascii
import time
from collections.abc import Collection

import httpx

from agent.errors import BadInput
from web.guards.bodies import JSON, MB

PATIENCE_S = 10.0


class PictureSource:
    """For one request, whose fetched pictures have one limit on their size and time."""

    def __init__(self, hosts: Collection[str]) -> None:
        self._hosts, self._room = hosts, JSON.most_bytes
        self._deadline_s = time.monotonic() + PATIENCE_S

    def __call__(self, url: str) -> bytes:
        if url[:5].lower() != "data:":
            try:
                return self._fetch(httpx.URL(url))
            except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
                raise BadInput(f"a picture could not be fetched ({type(error).__name__})") from error
        head, _, body = url.partition(",")
        try:
            if head.lower().endswith(";base64"):
                return base64.b64decode("".join(body.split()), validate=True)
        except (binascii.Error, ValueError) as error:
            raise BadInput(f"a picture's base64 is damaged: {error}") from error
        raise BadInput("a picture's data URL must be in base64")

    def _fetch(self, url: httpx.URL) -> bytes:
        port = url.port or (443 if url.scheme == "https" else 80)
        if url.scheme not in ("http", "https") or f"{url.host}:{port}" not in self._hosts:
            raise BadInput("send a picture as a data URL, or list its HOST:PORT in GATEPOST_PICTURE_HOSTS")
        body, plain = bytearray(), {"Accept-Encoding": "identity"}
        with httpx.stream("GET", url, headers=plain, timeout=PATIENCE_S, trust_env=False) as answer:
            if answer.status_code != httpx.codes.OK:  # A redirect could lead to any host.
                raise BadInput(f"{url.host} answered {answer.status_code} for a picture")
            for piece in answer.iter_raw():
                body += piece
                if len(body) > self._room or time.monotonic() > self._deadline_s:
                    limits = f"{JSON.most_bytes // MB} MB and {PATIENCE_S:.0f} s"
                    raise BadInput(f"a request's fetched pictures may take at most {limits}")
        self._room -= len(body)
        return bytes(body)
