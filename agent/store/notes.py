"""Single facts about the whole store."""

from sqlmodel import Session, col, delete, select

from agent.store.tables import NoteRow

STORE_ID = "store_id"
RETENTION_STATE = "retention_state"
RETENTION_REPORT = "retention_report"
RETENTION_APPROVAL = "retention_approval"


def read_note(session: Session, name: str) -> str | None:
    return session.exec(select(NoteRow.value).where(NoteRow.name == name)).first()


def write_note(session: Session, name: str, value: str | None) -> None:
    session.exec(delete(NoteRow).where(col(NoteRow.name) == name))
    if value is not None:
        session.add(NoteRow(name=name, value=value))
