"""Hands one message to Apprise. A destination's address holds secrets, and reaches no log or error."""

import logging
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent.errors import BadInput
from agent.language.rule import Severity
from common.drafts import draft_folder

TIMEOUT_S = 30
READ_TIMEOUT_S = 20
"""Apprise waits 4 s, which makes a slow upload that did arrive look failed, and so repeats it."""
NO_IMAGE_NOTE = "(The picture could not be sent.)"
TEXT_ONLY = "the text went, but not the picture"
_PERMANENT_ERROR = re.compile(r"error=4(?!08|29)")
"""How Apprise's services quote a status that waiting will not change."""
_APPRISE_TYPES = {Severity.INFO: "info", Severity.WARNING: "warning", Severity.CRITICAL: "failure"}

# One of Apprise's services imports this, whichever service is in use.
warnings.filterwarnings("ignore", "SOCKS support in urllib3", module="urllib3")


@dataclass(frozen=True, slots=True)
class SendResult:
    is_sent: bool
    error: str | None = None
    """For a message that was sent, why its pictures were not."""


def redact_url(url: str) -> str:
    """A webhook's secret is its path, so only the service and a hint of the rest are left."""
    scheme, _, rest = _service(url).url(privacy=True).partition("://")
    host = rest.partition("?")[0].partition("/")[0].rpartition("@")[2]
    return f"{scheme}://{host if '.' in host or ':' in host else host[:3]}/…"


def send(url: str, title: str, body: str, severity: Severity, pictures: Sequence[bytes]) -> str | None:
    """Returns what went wrong, if anything did."""
    import apprise

    service, sender = _service(url), apprise.Apprise()
    service.socket_read_timeout = max(service.socket_read_timeout, READ_TIMEOUT_S)
    sender.add(service)
    with ExitStack() as stack:
        files = stack.enter_context(_as_files(pictures)) if pictures and service.attachment_support else None
        # As text, which Apprise escapes for a service that takes HTML.
        result = sender.notify(body, title, _APPRISE_TYPES[severity], "text", attach=files, timeout=TIMEOUT_S)
    if result:
        return None
    causes = [entry.message for entry in result.logs() if entry.level in ("WARNING", "ERROR")]
    return _redact_text(" ".join(causes[-1].split())[:200], url) if causes else "it gave no reason"


def send_with_fallback(
    url: str, title: str, body: str, severity: Severity, pictures: Sequence[bytes], *, is_late: bool = False
) -> SendResult:
    """Gives up the pictures if they are refused, as by a default ntfy, or if a late message fails at all.

    It needs no disk for the text, and raises nothing.
    """
    try:
        try:
            if (error := send(url, title, body, severity, pictures)) is None:
                return SendResult(is_sent=True)
            may_be_pictures = is_late or bool(_PERMANENT_ERROR.search(error))
        except OSError as failure:
            error, may_be_pictures = f"a temporary file could not be written: {failure.strerror}", True
        has_pictures = pictures and _service(url).attachment_support
        if (
            has_pictures
            and may_be_pictures
            and send(url, title, f"{body}\n{NO_IMAGE_NOTE}", severity, []) is None
        ):
            return SendResult(is_sent=True, error=f"{TEXT_ONLY}: {error}")
    except Exception as crash:  # noqa: BLE001 - The caller reports it. Its text may hold the address.
        error = f"Apprise failed with {type(crash).__name__}"
    return SendResult(is_sent=False, error=error)


@contextmanager
def _as_files(pictures: Sequence[bytes]) -> Iterator[list[str]]:
    with draft_folder(Path(tempfile.gettempdir())) as folder:
        files = [Path(folder, f"snapshot{place or ''}.jpg") for place in range(len(pictures))]
        for file, jpeg in zip(files, pictures, strict=True):
            file.write_bytes(jpeg)
        yield [str(file) for file in files]


def _service(url: str) -> Any:
    import apprise  # It takes a second, and most commands never need it.

    for name in ("apprise", "urllib3", "requests_oauthlib", "oauthlib"):  # Their lines can hold the address.
        logging.getLogger(name).propagate = False
    # Its icons are on GitHub, which the owner's phone would otherwise ask for them.
    asset = apprise.AppriseAsset(app_id="Gatepost", image_url_mask="", image_url_logo="")
    if (service := apprise.Apprise.instantiate(url, asset=asset)) is None:
        raise BadInput("that is no Apprise address, such as ntfy://topic or json://host/path")
    return service


def _redact_text(text: str, url: str) -> str:
    for part in url.partition("://")[2].translate(str.maketrans("/:@?&=", "      ")).split():
        text = text.replace(part, "…") if len(part) > 3 and part != "localhost" and "." not in part else text
    return text
