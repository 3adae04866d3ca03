"""The questions and answers of conversations."""

from datetime import datetime, timedelta

from sqlmodel import Session, col, delete, func, select

from agent.store.tables import TurnRow

KEPT_FOR = timedelta(days=30)
MOST_TURNS = 5000


def add_turn(session: Session, turn: TurnRow) -> None:
    session.add(turn)
    forget_old_turns(session, turn.asked_at)


def latest_turn(session: Session, conversation: str) -> TurnRow | None:
    turns = select(TurnRow).where(TurnRow.conversation == conversation)
    return session.exec(turns.order_by(col(TurnRow.id).desc()).limit(1)).first()


def latest_memory(session: Session, conversation: str) -> str | None:
    """A question that was declined leaves none, and so does not break the thread."""
    turns = select(TurnRow.memory).where(
        TurnRow.conversation == conversation, col(TurnRow.memory).is_not(None)
    )
    return session.exec(turns.order_by(col(TurnRow.id).desc()).limit(1)).first()


def forget_old_turns(session: Session, now: datetime) -> None:
    newest = session.exec(select(func.max(TurnRow.id))).one() or 0
    is_old = (col(TurnRow.asked_at) < now - KEPT_FOR) | (col(TurnRow.id) <= newest - MOST_TURNS)
    session.exec(delete(TurnRow).where(is_old))
