"""A remote server: its address, its time limits, and the ways in which a request to it can fail."""

import ipaddress
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import urlsplit

from vlm_engine.errors import ModelError
from vlm_engine.retry import retry_after_s

ROUTE = "/chat/completions"
_ADDRESS = re.compile(
    r"https?://(?:[a-z0-9_][a-z0-9._-]*|\[[0-9a-f:.]+\])(?::\d{1,5})?(?:/[\w.~:%/-]*)?",
    re.ASCII | re.IGNORECASE,
)

RETRYABLE_STATUSES = (408, 409, 429, 500, 502, 503, 504, 529)

# MERGED
# Where a remote model is, what it may be sent, and how long it may take.


@dataclass(frozen=True)
class Endpoint:
    url: str
    """What comes before /chat/completions."""
    model: str
    key: str | None = field(default=None, repr=False)
    sends_pictures: bool = False
    """Whether pictures may go to it even though it is off this machine."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "url", checked_url(self.url))
        if self.key is not None and not re.fullmatch(r"[!-~]{1,4096}", self.key):
            raise ModelError("A key is one word of ASCII, with no spaces")

    @property
    def is_on_this_machine(self) -> bool:
        """Names are not looked up, since what they stand for can change between one request and the next."""
        if self.model.lower().endswith((":cloud", "-cloud")):  # A local Ollama passes these on to its makers.
            return False
        host = urlsplit(self.url).hostname or ""
        try:
            return host == "localhost" or ipaddress.ip_address(host).is_loopback
        except ValueError:
            return False

    @property
    def may_see_pictures(self) -> bool:
        return self.sends_pictures or self.is_on_this_machine

    def redact_key(self, text: str) -> str:
        return text.replace(self.key, "[key]") if self.key else text


@dataclass(frozen=True)
class RequestLimits:
    connect_s: float = 5
    first_token_s: float = 120
    """A server may have to load its model first."""
    stall_s: float = 30
    total_s: float = 300
    """For a request with all its retries and the pauses between them."""
    retries: int = 2
    first_pause_s: float = 0.5
    max_pause_s: float = 20
    """A server that asks for more is given up on."""
    reply_bytes: int = 16_000_000


def checked_url(url: str) -> str:
    """No message quotes it, since a wrong one may hold a key."""
    url = url.strip().rstrip("/").removesuffix(ROUTE)
    if re.search(r"[@?#]", url):
        raise ModelError("An engine's address may hold no login and no query; give its key separately")
    try:
        is_sound = len(url) <= 500 and _ADDRESS.fullmatch(url) and urlsplit(url).port != 0
    except ValueError:
        is_sound = False
    if not is_sound:
        raise ModelError(
            "An engine's address looks like http://127.0.0.1:8080/v1 or https://api.openai.com/v1"
        )
    return url if urlsplit(url).path else f"{url}/v1"


def origin(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}".lower()


# MERGED
# Sorts what a server says went wrong into what may pass and what will not.


class Unavailable(ModelError):
    """The server is down, busy or too slow. `wait_s` is how long it asked to be left alone."""

    def __init__(self, message: str, wait_s: float = 0) -> None:
        super().__init__(message)
        self.wait_s = wait_s


class AttemptError(Exception):
    """Of one attempt. It may quote the server, and so the key: it must never leave this package."""


class RetryableError(AttemptError):
    def __init__(self, cause: str, wait_s: float = 0, *, is_worth_retrying: bool = True) -> None:
        super().__init__(cause)
        self.wait_s, self.is_worth_retrying = wait_s, is_worth_retrying


class RequestRejected(AttemptError):
    """Another wording of the request might be accepted. `param` is the field that the server blames."""

    def __init__(self, cause: str, param: str = "") -> None:
        super().__init__(cause)
        self.param = param


def error_from_response(status: int, headers: Mapping[str, str], body: bytes) -> AttemptError:
    if status == 401:  # These messages quote part of the key.
        return AttemptError("it answered 401: its key is missing or wrong")
    if 300 <= status < 400:
        return AttemptError(f"it answered {status}, and redirects are not followed; give its final address")
    try:
        message, param, code = read_error(json.loads(body))
    except (ValueError, RecursionError):
        text = body.decode(errors="replace")
        message, param, code = "" if text.lstrip().startswith("<") else text, "", ""
    cause = f"it answered {status}" + (f": {message}" if message.strip() else "")
    # llama.cpp and Ollama answer 500 to some requests that they can never take.
    if status in (400, 403, 422) or (status == 500 and re.search("not support|unsupported", message, re.I)):
        return RequestRejected(cause, param)
    if status in RETRYABLE_STATUSES:
        return RetryableError(cause, _wait_s(headers), is_worth_retrying=code != "insufficient_quota")
    return AttemptError(cause)


def read_error(document: object) -> tuple[str, str, str]:
    """Its message, field and code. Servers nest them in `error`, or not, or give only a string."""
    error = document.get("error", document) if isinstance(document, dict) else document
    if not isinstance(error, dict):
        return str(error), "", ""
    message = error.get("message") or error.get("detail") or ""
    return str(message), str(error.get("param") or ""), str(error.get("code") or "")


def _wait_s(headers: Mapping[str, str]) -> float:
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d{1,9}(\.\d+)?", value := headers.get(name, "").strip()):
            return float(value) * unit_s
    return retry_after_s(headers.get("retry-after", ""), datetime.now(UTC))
