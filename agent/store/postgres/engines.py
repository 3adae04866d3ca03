"""Pools of connections, and transactions whose failures are one line."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psycopg
from sqlalchemy import Connection, Engine, Integer, create_engine, exc

from agent.errors import StoreError
from agent.store import backend
from agent.store.postgres.address import Address, Link


class _AnyInteger(Integer):
    """Sent without the dialect's cast to 32 bits, which a large limit would overflow."""


def pooled(connect: Callable[[], Link], *, kept: int, most: int) -> Engine:
    """A connection is tested as it leaves the pool, so one that a restart has broken is replaced."""
    engine = create_engine(
        "postgresql+psycopg://",
        creator=connect,
        pool_size=kept,
        max_overflow=most - kept,
        pool_timeout=backend.BUSY_TIMEOUT_S,
        pool_pre_ping=True,
        hide_parameters=True,
        use_native_hstore=False,
    )
    engine.dialect.colspecs = {**engine.dialect.colspecs, Integer: _AnyInteger}
    return engine


@contextmanager
def transaction(engine: Engine, address: Address) -> Iterator[Connection]:
    try:
        with engine.begin() as connection:
            yield connection
    except exc.DBAPIError as error:
        if not isinstance(error.orig, psycopg.Error):
            raise  # During a copy, it is the other database's to explain.
        raise address.explain(error.orig) from error
    except psycopg.Error as error:
        raise address.explain(error) from error
    except exc.TimeoutError as error:
        raise StoreError(f"cannot use {address.name}: it is busy") from error
