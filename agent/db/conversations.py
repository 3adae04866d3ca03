"""The questions and answers of conversations."""

import re
from collections.abc import Collection

from sqlmodel import Session, col, delete, select

from agent.db.tables import EventRow, TurnRow

MAX_TURNS = 5000
ERASED_ANSWER = "This answer was removed, because an event in it has been deleted."
_EVENT_NUMBER = re.compile(r"(?:#|\bevent )(\d{1,19})\b", re.IGNORECASE)
_EVENT_IN_JSON = re.compile(r'"event_id": ?(\d+)')


def add_turn(session: Session, turn: TurnRow, shown_ids: Collection[int] = ()) -> None:
    """Stores a turn. Its text is erased if an event that it shows was deleted while it was answered."""
    if len(session.exec(select(EventRow.id).where(col(EventRow.id).in_(shown_ids))).all()) < len(shown_ids):
        _erase(turn)
    session.add(turn)
    session.flush()
    session.exec(delete(TurnRow).where(col(TurnRow.id) <= turn.id - MAX_TURNS))


def latest_turn(session: Session, conversation: str) -> TurnRow | None:
    turns = select(TurnRow).where(TurnRow.conversation == conversation)
    return session.exec(turns.order_by(col(TurnRow.id).desc()).limit(1)).first()


def latest_state(session: Session, conversation: str) -> str | None:
    """Returns the conversation's latest state. A declined question stores none, and is skipped."""
    turns = select(TurnRow.memory).where(
        TurnRow.conversation == conversation, col(TurnRow.memory).is_not(None)
    )
    return session.exec(turns.order_by(col(TurnRow.id).desc()).limit(1)).first()


def erase_turns_about(session: Session, event_ids: set[int]) -> None:
    """Erases the text of each turn that cites one of these events, or that looked at one."""
    texts = select(TurnRow.id, TurnRow.question, TurnRow.answer, TurnRow.memory)
    erased = []
    for key, question, answer, state, result in session.connection().execute(
        texts.add_columns(col(TurnRow.result))
    ):
        cited = _EVENT_NUMBER.findall(f"{question}\n{answer}") + _EVENT_IN_JSON.findall(f"{state}\n{result}")
        if not event_ids.isdisjoint(map(int, cited)):
            erased.append(key)
    for key in erased:
        _erase(session.get_one(TurnRow, key))


def _erase(turn: TurnRow) -> None:
    """Erases a turn's text and evidence. Its state has no descriptions, and stays for follow-ups."""
    turn.question, turn.answer, turn.result = "", ERASED_ANSWER, None
