"""Hashes and checks passwords with Argon2id."""

import threading
import unicodedata
from functools import cache

from argon2 import PasswordHasher
from argon2.exceptions import InvalidHashError, VerificationError

from agent.errors import BadInput
from agent.limits import storable

LEAST_CHARS, MOST_CHARS = 8, 1024

_HASHER = PasswordHasher(time_cost=3, memory_cost=32 * 1024, parallelism=1)
_ONE_AT_A_TIME = threading.Lock()
"""Each hash takes 32 MB, so a crowd of logins must not run together."""


def hashed(password: str) -> str:
    if not LEAST_CHARS <= len(password) <= MOST_CHARS:
        raise BadInput(f"a password needs from {LEAST_CHARS} to {MOST_CHARS:,} characters")
    with _ONE_AT_A_TIME:
        return _HASHER.hash(_normal(password))


def matches(password: str, stored: str | None) -> bool:
    """With nothing stored it takes as long, so that the time does not tell which names exist."""
    against = stored or _decoy()
    try:
        with _ONE_AT_A_TIME:
            return _HASHER.verify(against, _normal(password[: MOST_CHARS + 1])) and stored is not None
    except (VerificationError, InvalidHashError):
        return False


def _normal(password: str) -> str:
    """Keyboards differ in how they compose an accented letter."""
    return unicodedata.normalize("NFKC", storable(password))


@cache
def _decoy() -> str:
    return hashed("nobody's password")
