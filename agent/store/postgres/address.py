"""Where the database is, and how to connect to it without ever showing its password."""

import re
from typing import Any

import psycopg
from psycopg.abc import Buffer
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.string import StrDumperUnknown

from agent.errors import StoreError
from agent.store import backend

Link = psycopg.Connection[tuple[Any, ...]]

# Both ends give up on a silent peer within half a minute, which also frees a vanished writer's lock.
_CLIENT_DEFAULTS: dict[str, Any] = {
    "application_name": "gatepost",
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
}
_SERVER_SETTINGS = {
    "tcp_keepalives_idle": 10,
    "tcp_keepalives_interval": 5,
    "tcp_keepalives_count": 3,
    "tcp_user_timeout": 25_000,
    # Compiling a question about many spans takes far longer than answering it.
    "jit": "off",
}
_MALFORMED = (
    "GATEPOST_DATABASE_URL is not of the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE?OPTION=VALUE, "
    "with any @ / ? % or space in a part percent-encoded"
)


class Address:
    def __init__(self, url: str) -> None:
        self._parts: dict[str, Any] = _CLIENT_DEFAULTS | _parse(url) | {"client_encoding": "UTF8"}
        host, port, name = (self._parts.get(key) for key in ("host", "port", "dbname"))
        place = f" at {host}{f':{port}' if port else ''}" if host else ""
        self.name = f"the PostgreSQL database{f' {name}' if name else ''}{place}"

    def connect(self) -> Link:
        # Without prepared statements, each plan is made for its own window and filters.
        link = psycopg.connect(**self._parts, prepare_threshold=None)
        try:
            link.adapters.register_dumper(str, _WithoutNul)
            settings = _SERVER_SETTINGS | {"lock_timeout": round(1000 * backend.BUSY_TIMEOUT_S)}
            link.execute("; ".join(f"SET {name} = {value}" for name, value in settings.items()).encode())
            link.commit()
        except BaseException:
            link.close()
            raise
        return link

    def explain(self, error: BaseException) -> StoreError:
        """Only the first line is kept: the others may quote a row."""
        cause = " ".join(str(error).strip().partition("\n")[0].split())
        return StoreError(f"cannot use {self.name}: {cause.rpartition('failed: ')[2]}")


class _WithoutNul(StrDumperUnknown):
    """PostgreSQL's text cannot hold NUL, and one such character must not make a write fail for ever."""

    def dump(self, obj: str) -> Buffer | None:
        return super().dump(backend.without_nul(obj))


def _parse(url: str) -> dict[str, Any]:
    rest = url.partition("://")[2]
    # libpq would take the tail of such a password for the host or the database, and quote it in errors.
    if re.search(r"[@/?].*@", rest, re.DOTALL):
        raise StoreError(_MALFORMED)
    try:
        parts = conninfo_to_dict(f"postgresql://{rest}")
    except (psycopg.Error, UnicodeError):
        raise StoreError(_MALFORMED) from None  # The cause quotes the URL.
    if not re.fullmatch(r"[0-9,]*", str(parts.get("port", ""))):
        raise StoreError(_MALFORMED)
    return parts
