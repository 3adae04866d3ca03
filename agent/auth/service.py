"""Manages users and their passwords, and the tokens of sessions, API clients and phones."""

import hashlib
import hmac
import logging
import secrets
import threading
import unicodedata
from datetime import datetime, timedelta
from functools import cache

from argon2 import PasswordHasher
from argon2.exceptions import InvalidHashError, VerificationError
from sqlalchemy import ColumnElement
from sqlmodel import Session, col, delete, func, select, update

from agent.auth.schemas import IssuedToken, Principal, Role, TokenInfo, TokenKind, User
from agent.context import AppContext
from agent.db.database import read_meta, write_meta
from agent.db.tables import TokenRow, UserRow
from agent.errors import BadInput, NotFound, StoreError
from agent.validation import sanitize_text, validate_name
from camera.names import fold

log = logging.getLogger(__name__)

SESSION_IDLE = timedelta(days=30)
MAX_SESSIONS, MAX_API_TOKENS = 20, 100
PREFIX = "gp_"

MIN_PASSWORD_CHARS, MAX_PASSWORD_CHARS = 8, 1024

_HASHER = PasswordHasher(time_cost=3, memory_cost=32 * 1024, parallelism=1)
_HASH_LOCK = threading.Lock()
"""Each hash takes 32 MB, so only one runs at a time."""

MAX_USERS = 100

PROXIES_KEY = "reverse_proxies"
MAX_PROXIES = 8


class TokenService:
    """Manages tokens. Authenticating only reads, so it works while the database is locked."""

    def __init__(self, ctx: AppContext) -> None:
        self._ctx = ctx
        self._used_at: dict[int, datetime] = {}

    def open_session(self, user_id: int, browser: str) -> IssuedToken:
        """Starts a session. If the user already has `MAX_SESSIONS`, the one idle for longest ends."""
        with self._ctx.database.write() as session:
            of_user = _tokens_of(user_id, "session")
            sessions = self._read(session, of_user)
            sessions.sort(key=lambda token: token.used_at or token.made_at, reverse=True)
            kept = [token.id for token in sessions[: MAX_SESSIONS - 1]]
            session.exec(delete(TokenRow).where(of_user, col(TokenRow.id).not_in(kept)))
            return self._add(session, "session", browser, user_id=user_id)

    def create_api_token(self, name: str, role: Role, creator_id: int | None = None) -> IssuedToken:
        """Creates an API token. If a user created it, it is valid only while that user is an admin."""
        name = validate_name(name, "token's name")
        with self._ctx.database.write() as session:
            if session.exec(select(func.count()).where(TokenRow.kind == "token")).one() >= MAX_API_TOKENS:
                raise BadInput(f"there may be at most {MAX_API_TOKENS} tokens")
            return self._add(session, "token", name, role, creator_id)

    def pair(self, camera: str) -> IssuedToken:
        """Creates the token for a camera's phone, and revokes that of any earlier phone."""
        with self._ctx.database.write() as session:
            unpair_phone(session, camera)
            return self._add(session, "phone", camera)

    def authenticate(self, secret: str) -> Principal | None:
        """Returns who the secret belongs to, or None if it is unknown or has expired."""
        with self._ctx.database.read() as session:
            chosen = select(TokenRow, UserRow).outerjoin(UserRow).where(TokenRow.digest == _digest(secret))
            if (found := session.exec(chosen).first()) is None or self._has_expired(found[0]):
                return None
        row, user = found
        self._used_at[row.id] = self._ctx.clock()
        token = self._token_info(row, user)
        if token.kind == "session":
            return Principal(row.id, token.kind, token.user or token.name, token.role, row.user_id)
        return Principal(row.id, token.kind, token.name, token.role, None, row.user_id)

    def all(self, kind: TokenKind, user_id: int | None = None) -> list[TokenInfo]:
        """Lists the tokens of one kind, newest first."""
        of_user = [] if user_id is None else [col(TokenRow.user_id) == user_id]
        with self._ctx.database.read() as session:
            return self._read(session, col(TokenRow.kind) == kind, *of_user)

    def revoke(self, kind: TokenKind, token_id: int, user_id: int | None = None) -> None:
        """Revokes a token. If `user_id` is given, the token must belong to that user."""
        with self._ctx.database.write() as session:
            row = session.get(TokenRow, token_id)
            if row is None or row.kind != kind or user_id not in (None, row.user_id):
                raise NotFound(f"there is no {kind} {token_id}")
            session.delete(row)

    def save_last_used(self) -> None:
        """Stores the time at which each token was last used."""
        if used := dict(self._used_at):
            with self._ctx.database.write() as session:
                for token_id, at in used.items():
                    session.exec(update(TokenRow).where(col(TokenRow.id) == token_id).values(used_at=at))
            for token_id in used:
                del self._used_at[token_id]

    def _add(
        self,
        session: Session,
        kind: TokenKind,
        name: str,
        role: Role | None = None,
        user_id: int | None = None,
    ) -> IssuedToken:
        secret, now = PREFIX + secrets.token_urlsafe(32), self._ctx.clock()
        row = TokenRow(kind=kind, digest=_digest(secret), name=name, role=role, user_id=user_id, made_at=now)
        session.add(row)
        session.flush()
        return IssuedToken(**self._read(session, col(TokenRow.id) == row.id)[0].model_dump(), token=secret)

    def _read(self, session: Session, *conditions: ColumnElement[bool]) -> list[TokenInfo]:
        rows = (
            select(TokenRow, UserRow).outerjoin(UserRow).where(*conditions).order_by(col(TokenRow.id).desc())
        )
        return [self._token_info(row, user) for row, user in session.exec(rows) if not self._has_expired(row)]

    def _token_info(self, row: TokenRow, user: UserRow | None) -> TokenInfo:
        zone, used_at = self._ctx.zone, self._used_at.get(row.id, row.used_at)
        return TokenInfo.model_validate(
            row.model_dump(include={"id", "kind", "name"})
            | {
                "role": row.role or (user and user.role),
                "user": user and user.name,
                "made_at": row.made_at.astimezone(zone),
                "used_at": used_at and used_at.astimezone(zone),
            }
        )

    def _has_expired(self, row: TokenRow) -> bool:
        used_at = self._used_at.get(row.id, row.used_at or row.made_at)
        return row.kind == "session" and self._ctx.clock() - used_at > SESSION_IDLE


def unpair_phone(session: Session, camera: str) -> None:
    """Revokes the token of a camera's phone."""
    for row in session.exec(select(TokenRow).where(TokenRow.kind == "phone")).all():
        if fold(row.name) == fold(camera):
            session.delete(row)


def _digest(secret: str) -> str:
    """Hashes a secret. It has 256 random bits, so it needs no slow hash."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def hash_password(password: str) -> str:
    """Validates a password's length, and hashes it with Argon2id."""
    if not MIN_PASSWORD_CHARS <= len(password) <= MAX_PASSWORD_CHARS:
        raise BadInput(f"a password needs from {MIN_PASSWORD_CHARS} to {MAX_PASSWORD_CHARS:,} characters")
    with _HASH_LOCK:
        return _HASHER.hash(_normalize(password))


def verify_password(password: str, stored: str | None) -> bool:
    """Checks a password. It takes as long without a stored hash, so timing does not reveal user names."""
    against = stored or _dummy_hash()
    try:
        with _HASH_LOCK:
            return (
                _HASHER.verify(against, _normalize(password[: MAX_PASSWORD_CHARS + 1])) and stored is not None
            )
    except (VerificationError, InvalidHashError):
        return False


def _normalize(password: str) -> str:
    """Normalizes a password, because keyboards differ in how they compose accented letters."""
    return unicodedata.normalize("NFKC", sanitize_text(password))


@cache
def _dummy_hash() -> str:
    return hash_password("nobody's password")


class UserService:
    """Manages users. Names that differ only in letter case or spacing are the same user."""

    def __init__(self, ctx: AppContext) -> None:
        self._ctx = ctx

    def all(self) -> list[User]:
        with self._ctx.database.read() as session:
            rows = session.exec(select(UserRow))  # The database would sort by its own locale.
            return [_user(row) for row in sorted(rows, key=lambda row: row.folded_name)]

    def named(self, name: str) -> User:
        users = self.all()
        if found := next((user for user in users if fold(user.name) == fold(name)), None):
            return found
        others = f"; there are: {', '.join(user.name for user in users)}" if users else ""
        raise NotFound(f"no user is named {name}{others}")

    def add(self, name: str, password: str, role: Role, *, only_if_first: bool = False) -> User:
        name = validate_name(name, "user's name")
        row = UserRow(name=name, folded_name=fold(name), role=role, password_hash=hash_password(password))
        with self._ctx.database.write() as session:
            count = session.exec(select(func.count()).select_from(UserRow)).one()
            if count and only_if_first:
                raise BadInput("Gatepost has been set up already")
            if not count and role != "admin":
                raise BadInput("the first user must be an admin")
            if count >= MAX_USERS:
                raise BadInput(f"there may be at most {MAX_USERS} users")
            if _find(session, name):
                raise BadInput(f"there is already a user named {name}")
            session.add(row)
            session.flush()
            return _user(row)

    def authenticate(self, name: str, password: str) -> User | None:
        with self._ctx.database.read() as session:
            row = _find(session, name)
        is_valid = verify_password(password, row.password_hash if row else None)
        return _user(row) if row and is_valid else None

    def password_hash(self, user_id: int) -> str:
        with self._ctx.database.read() as session:
            return _row(session, user_id).password_hash

    def get(self, user_id: int) -> User:
        with self._ctx.database.read() as session:
            return _user(_row(session, user_id))

    def set_password(self, user_id: int, password: str, *, keep_session_id: int | None = None) -> None:
        """Changes a password and ends the user's sessions, since the old password may have opened them."""
        password_hash = hash_password(password)
        with self._ctx.database.write() as session:
            _row(session, user_id).password_hash = password_hash
            session.exec(
                delete(TokenRow).where(_tokens_of(user_id, "session"), col(TokenRow.id) != keep_session_id)
            )

    def set_role(self, user_id: int, role: Role) -> User:
        with self._ctx.database.write() as session:
            row = _row(session, user_id)
            if role != "admin":
                _require_other_admin(session, row)
                session.exec(delete(TokenRow).where(_tokens_of(user_id, "token")))
            row.role = role
            return _user(row)

    def remove(self, user_id: int) -> None:
        with self._ctx.database.write() as session:
            _require_other_admin(session, row := _row(session, user_id))
            session.delete(row)


def _require_other_admin(session: Session, leaving: UserRow) -> None:
    if not session.exec(select(UserRow.id).where(UserRow.role == "admin", UserRow.id != leaving.id)).first():
        raise BadInput(f"{leaving.name} is the only admin: add another first")


def _tokens_of(user_id: int, kind: TokenKind) -> ColumnElement[bool]:
    return (col(TokenRow.user_id) == user_id) & (col(TokenRow.kind) == kind)


def _find(session: Session, name: str) -> UserRow | None:
    return session.exec(select(UserRow).where(UserRow.folded_name == fold(name))).first()


def _row(session: Session, user_id: int) -> UserRow:
    if (row := session.get(UserRow, user_id)) is None:
        raise NotFound(f"there is no user {user_id}")
    return row


def _user(row: UserRow) -> User:
    return User.model_validate(row, from_attributes=True)


class KnownClients:
    """Remembers the browsers and reverse proxies that users have logged in through.

    Being known grants no access. It only decides whose failed logins are counted together.
    """

    def __init__(self, ctx: AppContext) -> None:
        self._ctx = ctx
        self._proxies: tuple[str, ...] | None = None
        self._lock = threading.Lock()

    def new_browser_token(self, user: str) -> str:
        """Returns a token that is valid until the user's password changes. Nothing is stored."""
        browser_id = secrets.token_hex(16)
        return f"{browser_id}.{self._signature(user, browser_id)}"

    def browser_id(self, user: str, token: str) -> str | None:
        """Returns the browser's id if the token was given to this user, and otherwise None."""
        browser_id, _, shown = token.partition(".")
        signature = self._signature(user, browser_id)
        is_valid = signature and hmac.compare_digest(shown.encode(errors="replace"), signature.encode())
        return browser_id if is_valid else None

    def proxies(self) -> tuple[str, ...]:
        """Returns the proxies' IP addresses, the newest last."""
        if self._proxies is None:
            with self._ctx.database.read() as session:
                self._proxies = tuple((read_meta(session, PROXIES_KEY) or "").split())
        return self._proxies

    def add_proxy(self, address: str) -> None:
        with self._lock:
            if address in self.proxies():
                return
            self._proxies = known = (*self.proxies(), address)[-MAX_PROXIES:]
        log.info(
            "An admin came through a reverse proxy at %s. Its clients get separate login limits.", address
        )
        try:
            with self._ctx.database.write() as session:
                write_meta(session, PROXIES_KEY, " ".join(known))
        except StoreError as error:
            log.warning("The reverse proxy at %s is known only until serve restarts: %s", address, error)

    def _signature(self, user: str, browser_id: str) -> str | None:
        """Signs a browser's id.

        The key is the password's hash, whose random salt never leaves the database.
        """
        with self._ctx.database.read() as session:
            key = session.exec(select(UserRow.password_hash).where(UserRow.folded_name == fold(user))).first()
        message = browser_id.encode(errors="replace")
        return key and hmac.new(key.encode(), message, hashlib.sha256).hexdigest()
