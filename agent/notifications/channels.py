"""Notification channels: the ways in which a message reaches a destination.

To add one, implement `NotificationChannel` here, and return it from `open_channel` for its URL scheme. A
destination's URL contains secrets, so it must never appear in a log or an error.
"""

import logging
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from agent.errors import BadInput
from agent.query.rule import Severity
from common.drafts import draft_folder

TIMEOUT_S = 30
READ_TIMEOUT_S = 20
"""With Apprise's default of 4 s, a slow upload that did arrive looks failed, and is sent twice."""
NO_IMAGE_NOTE = "(The picture could not be sent.)"
TEXT_ONLY = "the text went, but not the picture"
"""How a stored error starts if only the images failed. Stored errors are matched against it."""
_PERMANENT_ERROR = re.compile(r"error=4(?!08|29)")
"""Matches Apprise's text for an HTTP status that a retry will not change."""
_APPRISE_TYPES = {Severity.INFO: "info", Severity.WARNING: "warning", Severity.CRITICAL: "failure"}

# One of Apprise's services imports this, whichever service is in use.
warnings.filterwarnings("ignore", "SOCKS support in urllib3", module="urllib3")


@dataclass(frozen=True, slots=True)
class SendResult:
    is_sent: bool
    error: str | None = None
    """Why it failed. If the message was sent, why its images were not."""


class NotificationChannel(Protocol):
    """A way to send messages to one destination."""

    @property
    def redacted_url(self) -> str:
        """The destination's URL without its secrets, for display."""

    @property
    def supports_images(self) -> bool: ...

    def send(self, title: str, body: str, severity: Severity, images: Sequence[bytes]) -> str | None:
        """Sends one message. Returns None, or an error that contains no secrets."""


class AppriseChannel:
    """Sends to any service that Apprise supports, such as ntfy, Telegram or email."""

    def __init__(self, url: str) -> None:
        import apprise  # Importing it takes a second, and most commands never need it.

        for name in ("apprise", "urllib3", "requests_oauthlib", "oauthlib"):  # These can log the URL.
            logging.getLogger(name).propagate = False
        # Apprise's default icons would make the owner's phone contact GitHub.
        asset = apprise.AppriseAsset(app_id="Gatepost", image_url_mask="", image_url_logo="")
        service: Any = apprise.Apprise.instantiate(url, asset=asset)
        if service is None:
            raise BadInput("that is not an Apprise address, such as ntfy://topic or json://host/path")
        service.socket_read_timeout = max(service.socket_read_timeout, READ_TIMEOUT_S)
        self._url, self._service, self._sender = url, service, apprise.Apprise()
        self._sender.add(service)

    @property
    def redacted_url(self) -> str:
        """Keeps only the scheme and the host, because a webhook's path is its secret."""
        scheme, _, rest = self._service.url(privacy=True).partition("://")
        host = rest.partition("?")[0].partition("/")[0].rpartition("@")[2]
        return f"{scheme}://{host if '.' in host or ':' in host else host[:3]}/…"

    @property
    def supports_images(self) -> bool:
        return bool(self._service.attachment_support)

    def send(self, title: str, body: str, severity: Severity, images: Sequence[bytes]) -> str | None:
        with _as_files(images) if images and self.supports_images else nullcontext() as files:
            # Sent as text, which Apprise escapes for a service that takes HTML.
            result = self._sender.notify(
                body, title, _APPRISE_TYPES[severity], "text", attach=files, timeout=TIMEOUT_S
            )
        if result:
            return None
        causes = [entry.message for entry in result.logs() if entry.level in ("WARNING", "ERROR")]
        return _redact_text(" ".join(causes[-1].split())[:200], self._url) if causes else "it gave no reason"


def open_channel(url: str) -> NotificationChannel:
    """Returns the channel for a destination's URL, or raises `BadInput`."""
    return AppriseChannel(url)


def send(url: str, title: str, body: str, severity: Severity, images: Sequence[bytes]) -> str | None:
    """Makes one attempt to send a message. Returns the error, if it failed."""
    return open_channel(url).send(title, body, severity, images)


def send_with_fallback(
    url: str, title: str, body: str, severity: Severity, images: Sequence[bytes], *, is_late: bool = False
) -> SendResult:
    """Sends a message, and sends it again as text alone if its images may have made it fail.

    That is when the server rejects it (as a default ntfy does), when the images cannot be written to disk,
    or when a late message fails for any reason. It never raises.
    """
    try:
        try:
            if (error := send(url, title, body, severity, images)) is None:
                return SendResult(is_sent=True)
            try_text = is_late or bool(_PERMANENT_ERROR.search(error))
        except OSError as failure:
            error, try_text = f"a temporary file could not be written: {failure.strerror}", True
        try_text = try_text and bool(images) and open_channel(url).supports_images
        if try_text and send(url, title, f"{body}\n{NO_IMAGE_NOTE}", severity, []) is None:
            return SendResult(is_sent=True, error=f"{TEXT_ONLY}: {error}")
    except Exception as crash:  # noqa: BLE001 - The caller reports it. Its text may contain the URL.
        error = f"sending failed with {type(crash).__name__}"
    return SendResult(is_sent=False, error=error)


@contextmanager
def _as_files(images: Sequence[bytes]) -> Iterator[list[str]]:
    with draft_folder(Path(tempfile.gettempdir())) as folder:
        files = [Path(folder, f"snapshot{index or ''}.jpg") for index in range(len(images))]
        for file, jpeg in zip(files, images, strict=True):
            file.write_bytes(jpeg)
        yield [str(file) for file in files]


def _redact_text(text: str, url: str) -> str:
    for part in url.partition("://")[2].translate(str.maketrans("/:@?&=", "      ")).split():
        text = text.replace(part, "…") if len(part) > 3 and part != "localhost" and "." not in part else text
    return text
