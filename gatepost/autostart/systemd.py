"""A systemd unit: the user's own, which needs no sudo, or the system's if the user is root."""

import getpass
import os
from pathlib import Path

import platformdirs

from gatepost.autostart.starter import STOP_S, Job, ask, tell
from gatepost.errors import CommandError
from gatepost.serving.locks import SERVE_LOCK_NAME
from gatepost.serving.unattended import OPEN_FILES

UNIT = "gatepost.service"

# There is no wait for the network, since the recorder goes on trying each camera by itself.
# `env` takes any path to the program, where systemd would refuse one with a quote in it.
TEMPLATE = """\
[Unit]
Description=Gatepost
RequiresMountsFor={data}
StartLimitIntervalSec=0

[Service]
# Until the data folder's disk is mounted, do not begin a new one in its place.
ExecStartPre=/usr/bin/env test -e {lock}
ExecStart=/usr/bin/env {command}
{environment}
SyslogIdentifier=gatepost
Restart=always
RestartSec=5
# The server stops its children in order, and itself restarts one that is killed for memory.
KillMode=mixed
OOMPolicy=continue
TimeoutStopSec={stop_s}
LimitNOFILE={open_files}
NoNewPrivileges=yes

[Install]
WantedBy={target}
"""


class Systemd:
    def __init__(self) -> None:
        self._is_root = os.geteuid() == 0
        self._scope = () if self._is_root else ("--user",)
        self._systemctl = ("systemctl", *self._scope)
        folder = (
            Path("/etc/systemd/system")
            if self._is_root
            else platformdirs.user_config_path("systemd") / "user"
        )
        self.file = folder / UNIT

    def render(self, job: Job) -> str:
        return TEMPLATE.format(
            data=_quoted(str(job.data)),
            lock=_argument(str(job.data / SERVE_LOCK_NAME)),
            command=" ".join(map(_argument, job.command)),
            environment="\n".join(_assignment(*each) for each in job.environment.items()),
            stop_s=STOP_S,
            open_files=OPEN_FILES,
            target="multi-user.target" if self._is_root else "default.target",
        )

    def serves(self, data: Path) -> bool:
        line = os.fsencode(_assignment("GATEPOST_DATA", str(data)))
        return self.file.exists() and line in self.file.read_bytes().splitlines()

    def check(self) -> None:
        if (done := ask(*self._systemctl, "show-environment")).returncode:
            cause = done.stderr.strip().partition("\n")[0]
            raise CommandError(
                f"systemd does not answer ({cause}). Log in as this user, not through su or sudo; "
                "without systemd, have your own init run gatepost serve"
            )

    def enable(self) -> list[str]:
        tell(*self._systemctl, "daemon-reload")
        tell(*self._systemctl, "enable", UNIT)
        if self._is_root:
            return ["It runs as root. Installing it as an ordinary user is safer."]
        if ask("loginctl", "--no-ask-password", "enable-linger", user := getpass.getuser()).returncode:
            return [
                f"It runs only while you are logged in, until you run: sudo loginctl enable-linger {user}"
            ]
        return []

    def disable(self) -> None:
        tell(*self._systemctl, "disable", UNIT)

    def start(self) -> None:
        tell(*self._systemctl, "start", UNIT)

    def stop(self) -> None:
        tell(*self._systemctl, "daemon-reload")  # It refuses to stop a unit that it has not read.
        tell(*self._systemctl, "stop", UNIT)

    def is_running(self) -> bool:
        return ask(*self._systemctl, "is-active", UNIT).returncode == 0

    def console(self, data: Path) -> str:
        return " ".join(("journalctl", *self._scope, "--unit", UNIT))


def _assignment(name: str, value: str) -> str:
    return f"Environment={_quoted(f'{name}={value}')}"


def _argument(word: str) -> str:
    return _quoted(word).replace("$", "$$")


def _quoted(word: str) -> str:
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
