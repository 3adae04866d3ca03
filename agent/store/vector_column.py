"""An embedding's column: little-endian float32 to Python and SQLite, and pgvector's type in PostgreSQL."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from sqlalchemy import ColumnElement, Dialect, LargeBinary, func
from sqlalchemy.types import UserDefinedType


class PgVector(UserDefinedType[bytes]):
    """Of no fixed width, since each model has its own."""

    cache_ok = True

    def get_col_spec(self, **_: object) -> str:
        return "VECTOR"

    def bind_processor(self, dialect: Dialect) -> Callable[[bytes | None], str | None]:
        return lambda value: None if value is None else str(np.frombuffer(value, "<f4").tolist())

    def column_expression(self, colexpr: ColumnElement[bytes]) -> ColumnElement[bytes]:
        return func.vector_send(colexpr, type_=self)

    def result_processor(self, dialect: Dialect, coltype: object) -> Callable[[bytes], bytes]:
        return lambda wire: np.frombuffer(wire, ">f4", offset=4).astype("<f4").tobytes()


def to_wire(vector: bytes) -> bytes:
    """pgvector's binary form: the width, two spare bytes, and big-endian numbers."""
    numbers = np.frombuffer(vector, "<f4")
    return struct.pack(">HH", len(numbers), 0) + numbers.astype(">f4").tobytes()


VECTOR: Any = LargeBinary().with_variant(PgVector(), "postgresql")
