"""The text index, as PostgreSQL's full-text search."""

import re
import unicodedata
from collections.abc import Sequence
from functools import reduce
from typing import Any

from sqlalchemy import ColumnElement, Connection, column, func, literal_column, text

_CONFIGURATION = "'gatepost_words'"
"""English stems and no stop words, since "up", "off" and "out" matter in a description."""
_INSERT = text(
    "INSERT INTO event_text (rowid, description, labels, words) "
    f"VALUES (:rowid, :description, :labels, to_tsvector({_CONFIGURATION}, :words))"
)


def add_texts(connection: Connection, rows: Sequence[Sequence[Any]]) -> None:
    """Each is an event's id, its description and its labels."""
    values = [
        {"rowid": key, "description": said, "labels": labels, "words": _plain(f"{said} {labels}")}
        for key, said, labels in rows
    ]
    connection.execute(_INSERT, values)


def has_any(words: Sequence[str]) -> ColumnElement[bool]:
    # `phraseto_tsquery` reads nothing as an operator.
    queries: list[ColumnElement[Any]] = [
        func.phraseto_tsquery(literal_column(_CONFIGURATION), _plain(word)) for word in words
    ]
    return column("words").bool_op("@@")(reduce(func.tsquery_or, queries))


def _plain(said: str) -> str:
    """Bare words, unaccented. PostgreSQL would take "red/blue" for a path, and fold case by its locale."""
    parted = unicodedata.normalize("NFKD", said).casefold()
    bare = unicodedata.normalize("NFC", re.sub("(?<=[a-z])[\u0300-\u036f]+", "", parted))
    return " ".join(re.findall(r"[^\W_]+", bare))
