"""Makes, checks and revokes the secrets of sessions, API tokens and phones."""

import hashlib
import secrets
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement
from sqlmodel import Session, col, delete, func, select, update

from agent.access.results import Caller, Key, KeyKind, NewKey, Role
from agent.errors import BadInput, NotFound
from agent.limits import checked_name
from agent.site import Site
from agent.store.access_tables import KeyRow, UserRow
from camera.names import fold

SESSION_IDLE = timedelta(days=30)
MOST_SESSIONS, MOST_TOKENS = 20, 100
PREFIX = "gp_"


class Keys:
    """Checking one only reads, so a locked database shuts nobody out."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._used_at: dict[int, datetime] = {}

    def open_session(self, user_id: int, browser: str) -> NewKey:
        """Past `MOST_SESSIONS`, the user's longest idle one ends."""
        with self._site.database.write() as session:
            theirs = (col(KeyRow.user_id) == user_id) & (col(KeyRow.kind) == "session")
            sessions = self._read(session, theirs)
            sessions.sort(key=lambda key: key.used_at or key.made_at, reverse=True)
            kept = [key.id for key in sessions[: MOST_SESSIONS - 1]]
            session.exec(delete(KeyRow).where(theirs, col(KeyRow.id).not_in(kept)))
            return self._add(session, "session", browser, user_id=user_id)

    def make_token(self, name: str, role: Role, maker_id: int | None = None) -> NewKey:
        """One that a user made lasts only while they are an admin."""
        name = checked_name(name, "token's name")
        with self._site.database.write() as session:
            if session.exec(select(func.count()).where(KeyRow.kind == "token")).one() >= MOST_TOKENS:
                raise BadInput(f"there may be at most {MOST_TOKENS} tokens")
            return self._add(session, "token", name, role, maker_id)

    def pair(self, camera: str) -> NewKey:
        """A camera has one phone, so any earlier one is shut out."""
        with self._site.database.write() as session:
            unpair(session, camera)
            return self._add(session, "phone", camera)

    def caller(self, secret: str) -> Caller | None:
        with self._site.database.read() as session:
            chosen = select(KeyRow, UserRow).outerjoin(UserRow).where(KeyRow.digest == _digest(secret))
            if (found := session.exec(chosen).first()) is None or self._has_lapsed(found[0]):
                return None
        row, user = found
        self._used_at[row.id] = self._site.clock()
        key = self._key(row, user)
        if key.kind == "session":
            return Caller(row.id, key.kind, key.user or key.name, key.role, row.user_id)
        return Caller(row.id, key.kind, key.name, key.role, None, row.user_id)

    def all(self, kind: KeyKind, user_id: int | None = None) -> list[Key]:
        """Newest first."""
        whose = [] if user_id is None else [col(KeyRow.user_id) == user_id]
        with self._site.database.read() as session:
            return self._read(session, col(KeyRow.kind) == kind, *whose)

    def revoke(self, kind: KeyKind, key_id: int, user_id: int | None = None) -> None:
        """With `user_id`, only if it is theirs."""
        with self._site.database.write() as session:
            row = session.get(KeyRow, key_id)
            if row is None or row.kind != kind or user_id not in (None, row.user_id):
                raise NotFound(f"there is no {kind} {key_id}")
            session.delete(row)

    def store_use(self) -> None:
        """Writes down when each key was last shown."""
        if used := dict(self._used_at):
            with self._site.database.write() as session:
                for key_id, at in used.items():
                    session.exec(update(KeyRow).where(col(KeyRow.id) == key_id).values(used_at=at))
            for key_id in used:
                del self._used_at[key_id]

    def _add(
        self, session: Session, kind: KeyKind, name: str, role: Role | None = None, user_id: int | None = None
    ) -> NewKey:
        secret, now = PREFIX + secrets.token_urlsafe(32), self._site.clock()
        row = KeyRow(kind=kind, digest=_digest(secret), name=name, role=role, user_id=user_id, made_at=now)
        session.add(row)
        session.flush()
        return NewKey(**self._read(session, col(KeyRow.id) == row.id)[0].model_dump(), token=secret)

    def _read(self, session: Session, *conditions: ColumnElement[bool]) -> list[Key]:
        rows = select(KeyRow, UserRow).outerjoin(UserRow).where(*conditions).order_by(col(KeyRow.id).desc())
        return [self._key(row, user) for row, user in session.exec(rows) if not self._has_lapsed(row)]

    def _key(self, row: KeyRow, user: UserRow | None) -> Key:
        zone, used_at = self._site.zone, self._used_at.get(row.id, row.used_at)
        return Key.model_validate(
            row.model_dump(include={"id", "kind", "name"})
            | {
                "role": row.role or (user and user.role),
                "user": user and user.name,
                "made_at": row.made_at.astimezone(zone),
                "used_at": used_at and used_at.astimezone(zone),
            }
        )

    def _has_lapsed(self, row: KeyRow) -> bool:
        used_at = self._used_at.get(row.id, row.used_at or row.made_at)
        return row.kind == "session" and self._site.clock() - used_at > SESSION_IDLE


def unpair(session: Session, camera: str) -> None:
    for row in session.exec(select(KeyRow).where(KeyRow.kind == "phone")).all():
        if fold(row.name) == fold(camera):
            session.delete(row)


def _digest(secret: str) -> str:
    """A secret is 256 random bits, so it needs no slow hash."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
