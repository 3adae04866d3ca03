"""The people who can log in."""

from sqlalchemy import ColumnElement
from sqlmodel import Session, col, delete, func, select

from agent.access import passwords
from agent.access.results import KeyKind, Role, User
from agent.errors import BadInput, NotFound
from agent.limits import checked_name
from agent.site import Site
from agent.store.access_tables import KeyRow, UserRow
from camera.names import fold

MOST_USERS = 100


class Users:
    """Names that differ only in letter case or spacing are the same user."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def all(self) -> list[User]:
        with self._site.database.read() as session:
            rows = session.exec(select(UserRow))  # The database would sort by its own locale.
            return [_user(row) for row in sorted(rows, key=lambda row: row.folded_name)]

    def named(self, name: str) -> User:
        users = self.all()
        if found := next((user for user in users if fold(user.name) == fold(name)), None):
            return found
        others = f"; there are: {', '.join(user.name for user in users)}" if users else ""
        raise NotFound(f"no user is named {name}{others}")

    def add(self, name: str, password: str, role: Role, *, only_if_first: bool = False) -> User:
        name = checked_name(name, "user's name")
        row = UserRow(name=name, folded_name=fold(name), role=role, password_hash=passwords.hashed(password))
        with self._site.database.write() as session:
            count = session.exec(select(func.count()).select_from(UserRow)).one()
            if count and only_if_first:
                raise BadInput("Gatepost has been set up already")
            if not count and role != "admin":
                raise BadInput("the first user must be an admin")
            if count >= MOST_USERS:
                raise BadInput(f"there may be at most {MOST_USERS} users")
            if _find(session, name):
                raise BadInput(f"there is already a user named {name}")
            session.add(row)
            session.flush()
            return _user(row)

    def check(self, name: str, password: str) -> User | None:
        with self._site.database.read() as session:
            row = _find(session, name)
        is_right = passwords.matches(password, row.password_hash if row else None)
        return _user(row) if row and is_right else None

    def password_hash(self, user_id: int) -> str:
        with self._site.database.read() as session:
            return _row(session, user_id).password_hash

    def get(self, user_id: int) -> User:
        with self._site.database.read() as session:
            return _user(_row(session, user_id))

    def set_password(self, user_id: int, password: str, *, spared_key: int | None = None) -> None:
        """It ends the user's sessions, since the old password may have opened any of them."""
        password_hash = passwords.hashed(password)
        with self._site.database.write() as session:
            _row(session, user_id).password_hash = password_hash
            session.exec(delete(KeyRow).where(_keys_of(user_id, "session"), col(KeyRow.id) != spared_key))

    def set_role(self, user_id: int, role: Role) -> User:
        with self._site.database.write() as session:
            row = _row(session, user_id)
            if role != "admin":
                _keep_an_admin(session, row)
                session.exec(delete(KeyRow).where(_keys_of(user_id, "token")))
            row.role = role
            return _user(row)

    def remove(self, user_id: int) -> None:
        with self._site.database.write() as session:
            _keep_an_admin(session, row := _row(session, user_id))
            session.delete(row)


def _keep_an_admin(session: Session, leaving: UserRow) -> None:
    if not session.exec(select(UserRow.id).where(UserRow.role == "admin", UserRow.id != leaving.id)).first():
        raise BadInput(f"{leaving.name} is the only admin: add another first")


def _keys_of(user_id: int, kind: KeyKind) -> ColumnElement[bool]:
    return (col(KeyRow.user_id) == user_id) & (col(KeyRow.kind) == kind)


def _find(session: Session, name: str) -> UserRow | None:
    return session.exec(select(UserRow).where(UserRow.folded_name == fold(name))).first()


def _row(session: Session, user_id: int) -> UserRow:
    if (row := session.get(UserRow, user_id)) is None:
        raise NotFound(f"there is no user {user_id}")
    return row


def _user(row: UserRow) -> User:
    return User.model_validate(row, from_attributes=True)
