"""Refuses a save that was made from an out-of-date page.

A form carries the version of the settings that it shows, and sends it as `If-Match`. The route compares
that with the version of what is stored. A request without the header is not checked.
"""

import hashlib
import hmac
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from pydantic_core import to_json
from starlette.exceptions import HTTPException

from agent.auth.schemas import User
from agent.cameras.service import Camera
from agent.inference.schemas import EngineList
from agent.notifications.schemas import Destination, Preferences
from camera.config import CameraConfig
from web.context import RequestContext, SettingsListing

STALE_MESSAGE = "nothing was saved, because this was changed somewhere else after the page showed it"

_CAMERA_OPTIONS = {"url", "substream_url", "user", "transport", "record", "audio", "mask_recording"}
_ENGINE_OPTIONS = {"name", "url", "model", "has_key", "key_variable", "may_see_pictures", "daily_cap"}
# A plain hash of a password would let anyone who sees the page test guesses.
_SECRETS_KEY = secrets.token_bytes(32)
_locks, _locks_lock = WeakValueDictionary[str, threading.Semaphore](), threading.Lock()


class Versions:
    """The version of each thing that a form can change. Templates and routes use the same methods."""

    def __init__(self, context: RequestContext) -> None:
        self._context = context

    def of(self, value: object) -> str:
        """Returns the version of a value that one form replaces whole, such as a layout or a schedule."""
        return _version(value)

    def camera(self, camera: Camera | CameraConfig) -> str:
        password = self._context.agent.cameras.config(camera.key).password
        return _version([getattr(camera, name) for name in sorted(_CAMERA_OPTIONS)], secret=password)

    def preferences(self, preferences: Preferences, *names: str) -> str:
        return _version({name: getattr(preferences, name) for name in sorted(names)})

    def broker(self) -> str:
        return _version(None, secret=self._context.agent.destinations.broker_url())

    def destinations(self, destinations: list[Destination]) -> str:
        return _version([(each.id, each.least_severity, each.digests) for each in destinations])

    def engines(self, found: EngineList) -> str:
        return _version([each.model_dump(include=_ENGINE_OPTIONS) for each in found.engines])

    def user(self, user: User) -> str:
        return _version(user.role, secret=self._context.agent.users.password_hash(user.id))

    def settings(self, listing: SettingsListing) -> str:
        return _version({each.name: each.value for each in listing.settings if each.in_dashboard})


def check_version(context: RequestContext, read: Callable[[Versions], str]) -> None:
    """Raises a 412 unless the request's `If-Match`, if it has one, is the version that `read` returns."""
    expected = context.request.headers.get("if-match", "*").strip()
    if expected != "*" and expected.strip('"') != read(Versions(context)):
        raise HTTPException(412, STALE_MESSAGE)


@contextmanager
def require_version(context: RequestContext, read: Callable[[Versions], str]) -> Iterator[None]:
    """Checks the version, and makes other requests to the same path wait until the block ends."""
    with _locks_lock:
        lock = _locks.setdefault(context.request.url.path, threading.Semaphore())
    with lock:
        check_version(context, read)
        yield


def _version(value: object, secret: str | None = None) -> str:
    secret_digest = hmac.digest(_SECRETS_KEY, secret.encode(errors="replace"), "sha256") if secret else b""
    return hashlib.sha256(to_json(value) + secret_digest).hexdigest()[:16]
