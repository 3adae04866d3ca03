"""The owner's choices that hold for every rule."""

from sqlmodel import Session

from agent.alerts.results import Preferences
from agent.store.notes import read_note, write_note

_NOTE = "preferences"


def read_preferences(session: Session) -> Preferences:
    return Preferences.model_validate_json(read_note(session, _NOTE) or "{}")


def change_preferences(session: Session, **changes: object) -> Preferences:
    changed = Preferences.model_validate(read_preferences(session).model_dump() | changes)
    write_note(session, _NOTE, changed.model_dump_json())
    return changed
