"""Where a remote model is, what it may be sent, and how long it may take."""

import ipaddress
import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from vlm_engine.errors import ModelError

ROUTE = "/chat/completions"
_ADDRESS = re.compile(
    r"https?://(?:[a-z0-9_][a-z0-9._-]*|\[[0-9a-f:.]+\])(?::\d{1,5})?(?:/[\w.~:%/-]*)?",
    re.ASCII | re.IGNORECASE,
)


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

    def without_key(self, text: str) -> str:
        return text.replace(self.key, "[key]") if self.key else text


@dataclass(frozen=True)
class Limits:
    connect_s: float = 5
    first_token_s: float = 120
    """A server may have to load its model first."""
    stall_s: float = 30
    whole_s: float = 300
    """For a request with all its retries and the pauses between them."""
    retries: int = 2
    first_pause_s: float = 0.5
    longest_pause_s: float = 20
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
