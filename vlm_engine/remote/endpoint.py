"""A remote server: its address, its time limits, and the ways in which a request to it can fail."""

import ipaddress
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import urlsplit

from vlm_engine.errors import ModelError
from vlm_engine.retry import TemporaryError, retry_after_s

ROUTE = "/chat/completions"
_ADDRESS = re.compile(
    r"https?://(?:[a-z0-9_][a-z0-9._-]*|\[[0-9a-f:.]+\])(?::\d{1,5})?(?:/[\w.~:%/-]*)?",
    re.ASCII | re.IGNORECASE,
)

RETRYABLE_STATUSES = (408, 409, 429, 500, 502, 503, 504, 529)


@dataclass(frozen=True)
class Endpoint:
    """The address, model and key of an OpenAI-compatible server."""

    url: str
    """The part before /chat/completions."""
    model: str
    key: str | None = field(default=None, repr=False)
    sends_pictures: bool = False
    """Whether images may be sent to it even though it is on another machine."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "url", normalize_url(self.url))
        if self.key is not None and not re.fullmatch(r"[!-~]{1,4096}", self.key):
            raise ModelError("A key is one word of ASCII, with no spaces")

    @property
    def is_on_this_machine(self) -> bool:
        """Whether the address is loopback. Names are not resolved, since DNS can change between requests."""
        if self.model.lower().endswith((":cloud", "-cloud")):  # A local Ollama forwards these to its cloud.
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
    """The timeouts, retries and size limit of a request."""

    connect_s: float = 5
    first_token_s: float = 120
    """A server may have to load its model first."""
    stall_s: float = 30
    total_s: float = 300
    """Includes all retries and the pauses between them."""
    retries: int = 2
    first_pause_s: float = 0.5
    max_pause_s: float = 20
    """A request is not retried if the server asks for a longer pause."""
    reply_bytes: int = 16_000_000


def normalize_url(url: str) -> str:
    """Checks a server's URL and returns its base. Errors never quote it, since it may contain a key."""
    url = url.strip().rstrip("/").removesuffix(ROUTE)
    if re.search(r"[@?#]", url):
        raise ModelError("An engine's address cannot include a login or a query; give its key separately")
    try:
        is_valid = len(url) <= 500 and _ADDRESS.fullmatch(url) and urlsplit(url).port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ModelError(
            "An engine's address looks like http://127.0.0.1:8080/v1 or https://api.openai.com/v1"
        )
    return url if urlsplit(url).path else f"{url}/v1"


def origin(url: str) -> str:
    """Returns a URL's scheme, host and port."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}".lower()


class Unavailable(ModelError):
    """The server is down, busy or too slow. `wait_s` is how long it asked the client to wait."""

    def __init__(self, message: str, wait_s: float = 0) -> None:
        super().__init__(message)
        self.wait_s = wait_s


class AttemptError(Exception):
    """One attempt failed. The message may contain the API key, so it must not leave this package."""


class RetryableError(TemporaryError, AttemptError):
    """The server is down, busy or too slow for now."""


class RequestRejected(AttemptError):
    """The server may accept the request in another form. `param` is the field that it objects to."""

    def __init__(self, cause: str, param: str = "") -> None:
        super().__init__(cause)
        self.param = param


def error_from_response(status: int, headers: Mapping[str, str], body: bytes) -> AttemptError:
    """Classifies an HTTP error response."""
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
    # llama.cpp and Ollama answer 500 to some requests that they will never accept.
    if status in (400, 403, 422) or (status == 500 and re.search("not support|unsupported", message, re.I)):
        return RequestRejected(cause, param)
    if status in RETRYABLE_STATUSES:
        return RetryableError(cause, _wait_s(headers), is_worth_retrying=code != "insufficient_quota")
    return AttemptError(cause)


def read_error(document: object) -> tuple[str, str, str]:
    """Returns an error's message, field and code. Servers nest these in `error`, or not, or send a string."""
    error = document.get("error", document) if isinstance(document, dict) else document
    if not isinstance(error, dict):
        return str(error), "", ""
    message = error.get("message") or error.get("detail") or ""
    return str(message), str(error.get("param") or ""), str(error.get("code") or "")


def _wait_s(headers: Mapping[str, str]) -> float:
    if re.fullmatch(r"\d{1,9}(\.\d+)?", wait_ms := headers.get("retry-after-ms", "").strip()):
        return float(wait_ms) / 1000
    return retry_after_s(headers.get("retry-after", ""), datetime.now(UTC))
