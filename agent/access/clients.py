"""The browsers and reverse proxies through which a user has logged in before."""

import hashlib
import hmac
import logging
import secrets
import threading

from sqlmodel import select

from agent.errors import StoreError
from agent.site import Site
from agent.store.access_tables import UserRow
from agent.store.notes import read_note, write_note
from camera.names import fold

log = logging.getLogger(__name__)

PROXIES_NOTE = "reverse_proxies"
MAX_PROXIES = 8


class KnownClients:
    """Neither grants any access. They only decide whose failed logins are counted together."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._proxies: tuple[str, ...] | None = None
        self._adding = threading.Lock()

    def new_browser_token(self, user: str) -> str:
        """Returns a token that is valid until the user's password changes. Nothing is stored."""
        browser_id = secrets.token_hex(16)
        return f"{browser_id}.{self._signature(user, browser_id)}"

    def browser_id(self, user: str, token: str) -> str | None:
        """Returns the browser's id if the token was given to this user, and otherwise None."""
        browser_id, _, shown = token.partition(".")
        signature = self._signature(user, browser_id)
        is_valid = signature and hmac.compare_digest(shown.encode(errors="replace"), signature.encode())
        return browser_id if is_valid else None

    def proxies(self) -> tuple[str, ...]:
        """Returns their IP addresses, the newest last."""
        if self._proxies is None:
            with self._site.database.read() as session:
                self._proxies = tuple((read_note(session, PROXIES_NOTE) or "").split())
        return self._proxies

    def add_proxy(self, address: str) -> None:
        with self._adding:
            if address in self.proxies():
                return
            self._proxies = known = (*self.proxies(), address)[-MAX_PROXIES:]
        log.info(
            "An admin came through a reverse proxy at %s. Its clients get separate login limits.", address
        )
        try:
            with self._site.database.write() as session:
                write_note(session, PROXIES_NOTE, " ".join(known))
        except StoreError as error:
            log.warning("The reverse proxy at %s is known only until serve restarts: %s", address, error)

    def _signature(self, user: str, browser_id: str) -> str | None:
        """The key is the password's hash, whose random salt never leaves the store."""
        with self._site.database.read() as session:
            key = session.exec(select(UserRow.password_hash).where(UserRow.folded_name == fold(user))).first()
        message = browser_id.encode(errors="replace")
        return key and hmac.new(key.encode(), message, hashlib.sha256).hexdigest()
