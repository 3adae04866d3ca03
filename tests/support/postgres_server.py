"""A throwaway PostgreSQL with pgvector on loopback, and databases in it that belong to an ordinary role."""

import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

import psycopg

from agent.db.database import Database

PASSWORD = "hunter2@/%? xyzzy"
_SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    "fsync": "off",
    "full_page_writes": "off",
    "wal_level": "minimal",
    "max_wal_senders": 0,
}


def find_programs():
    """The folder of the first PostgreSQL on PATH that has pgvector, or None."""
    for initdb in filter(None, (shutil.which("initdb", path=folder) for folder in os.get_exec_path())):
        programs = Path(initdb).resolve().parent
        if (programs / "pg_config").exists():
            shared = subprocess.check_output([programs / "pg_config", "--sharedir"], text=True).strip()
            if Path(shared, "extension", "vector.control").exists():
                return programs
    return None


class PostgresServer:
    def __init__(self, programs):
        self._programs = programs
        self._process = None
        self._numbers = itertools.count()

    def __enter__(self):
        with ExitStack() as on_failure:
            on_failure.push(self)
            self._set_up()
            on_failure.pop_all()
        return self

    def _set_up(self):
        # It refuses to run as root, and pytest's folders are closed to other users.
        self._folder, self._user = Path(tempfile.mkdtemp(prefix="gatepost-postgres-")), {}
        (self._folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (self._folder, self._folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        with socket.create_server(("127.0.0.1", 0)) as spare:
            self.port = spare.getsockname()[1]
        # A locale that sorts unlike SQLite, as most servers' do.
        locale = ["--encoding=UTF8", "--locale=C", "--locale-provider=icu", "--icu-locale=en-US"]
        login = ["--username=admin", "--auth=scram-sha-256", "--pwfile=password"]
        assert self._run("initdb", "--pgdata=data", "--no-sync", *locale, *login).wait() == 0, self.log
        self.start()
        self.as_admin(f"CREATE ROLE owner LOGIN PASSWORD '{PASSWORD}'", "CREATE DATABASE with_vectors")
        self.as_admin("CREATE EXTENSION vector", database="with_vectors")
        self.as_admin("CREATE DATABASE with_store OWNER owner TEMPLATE with_vectors")
        Database(self._folder / "gatepost", write=True, url=self.url("with_store")).close()

    def __exit__(self, *_):
        if self._process:
            self.stop()
        shutil.rmtree(self._folder)

    @property
    def log(self):
        return (self._folder / "log").read_text()

    def start(self):
        settings = [f"--{name}={value}" for name, value in (_SETTINGS | {"port": self.port}).items()]
        self._process, deadline = self._run("postgres", "-D", "data", *settings), time.monotonic() + 60
        while True:
            try:
                return self.as_admin("SELECT 1")
            except psycopg.OperationalError:
                assert self._process.poll() is None and time.monotonic() < deadline, self.log
                time.sleep(0.02)

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait(60)

    def url(self, database, user="owner"):
        return f"postgresql://{user}:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}/{database}"

    def create(self, options="TEMPLATE with_vectors"):
        """The URL of a new database: empty, or with a new store in it if made from `with_store`."""
        name = f"store{next(self._numbers)}"
        self.as_admin(f"CREATE DATABASE {name} OWNER owner {options}")
        return self.url(name)

    def drop(self, url):
        self.as_admin(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def as_admin(self, *statements, database="postgres"):
        with psycopg.connect(self.url(database, "admin"), autocommit=True) as connection:
            for statement in statements:
                connection.execute(statement)

    def _run(self, program, *arguments):
        with (self._folder / "log").open("a") as log:
            command = [self._programs / program, *arguments]
            return subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log, **self._user)


def query(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else []
