"""Which version of the format a database has, and bringing it up to date."""

from pathlib import Path

from sqlalchemy import Connection, inspect

from agent.errors import StoreError

MIGRATIONS = Path(__file__).with_name("migrations")


def known_revisions() -> list[str]:
    """Oldest first. They are read from the file names, so that opening a current store needs no Alembic."""
    return sorted(file.name[1:].partition("_")[0] for file in (MIGRATIONS / "versions").glob("v*.py"))


def read_revision(connection: Connection, name: str) -> str | None:
    """None for a database with no tables. Refuses one that this version must not touch."""
    tables = inspect(connection).get_table_names()
    if not tables:
        return None
    revision = None
    if "alembic_version" in tables and "event_text" in tables:  # Other programs use Alembic too.
        revision = connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
    if revision is None:
        raise StoreError(f"{name} is not a Gatepost database, and was left untouched")
    if revision not in known_revisions():
        raise StoreError(
            f"{name} is from a newer Gatepost (format {revision}), and was left untouched: upgrade Gatepost"
        )
    return str(revision)


def upgrade(connection: Connection, revision: str = "head") -> None:
    """Runs the missing migrations in the caller's transaction, so all of them land or none."""
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, revision)
