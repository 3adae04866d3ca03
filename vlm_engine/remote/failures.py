"""Sorts what a server says went wrong into what may pass and what will not."""

import json
import re
from collections.abc import Mapping
from datetime import UTC, datetime

from vlm_engine.errors import ModelError
from vlm_engine.hub.backoff import retry_after_s

PASSING = (408, 409, 429, 500, 502, 503, 504, 529)


class Unavailable(ModelError):
    """The server is down, busy or too slow. `wait_s` is how long it asked to be left alone."""

    def __init__(self, message: str, wait_s: float = 0) -> None:
        super().__init__(message)
        self.wait_s = wait_s


class Failure(Exception):
    """Of one attempt. It may quote the server, and so the key: it must never leave this package."""


class Passing(Failure):
    def __init__(self, cause: str, wait_s: float = 0, *, is_worth_retrying: bool = True) -> None:
        super().__init__(cause)
        self.wait_s, self.is_worth_retrying = wait_s, is_worth_retrying


class Refusal(Failure):
    """Another wording of the request might be accepted. `param` is the field that the server blames."""

    def __init__(self, cause: str, param: str = "") -> None:
        super().__init__(cause)
        self.param = param


def failure_of(status: int, headers: Mapping[str, str], body: bytes) -> Failure:
    if status == 401:  # These messages quote part of the key.
        return Failure("it answered 401: its key is missing or wrong")
    if 300 <= status < 400:
        return Failure(f"it answered {status}, and redirects are not followed; give its final address")
    try:
        message, param, code = read_error(json.loads(body))
    except (ValueError, RecursionError):
        text = body.decode(errors="replace")
        message, param, code = "" if text.lstrip().startswith("<") else text, "", ""
    cause = f"it answered {status}" + (f": {message}" if message.strip() else "")
    # llama.cpp and Ollama answer 500 to some requests that they can never take.
    if status in (400, 403, 422) or (status == 500 and re.search("not support|unsupported", message, re.I)):
        return Refusal(cause, param)
    if status in PASSING:
        return Passing(cause, _wait_s(headers), is_worth_retrying=code != "insufficient_quota")
    return Failure(cause)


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
