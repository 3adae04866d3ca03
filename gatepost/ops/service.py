"""Installs `serve` as a system service: launchd on a Mac, and systemd on Linux."""

import getpass
import os
import plistlib
import re
import subprocess
import sys
import time
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol
from xml.parsers.expat import ExpatError

import platformdirs

from common.files import make_private_folder, write_private
from gatepost.app import App
from gatepost.errors import FAILED, CommandError
from gatepost.instance import SERVE_LOCK_NAME, find_server, serve_lock
from gatepost.process import MAX_OPEN_FILES
from gatepost.server.listener import BindOptions, open_listener
from gatepost.server.main import CONSOLE_NAME, LOG_FOLDER_NAME
from gatepost.settings import Settings
from gatepost.settings.file import SettingsFile
from gatepost.settings.store import from_environment, with_absolute_path

STOP_TIMEOUT_S = 30

LAUNCHD_LABEL = "local.gatepost.serve"
LOCAL_NETWORK_ADVICE = (
    'If cameras say "No route to host" only under the service, allow Python in System Settings, under '
    "Privacy & Security and Local Network. If it is not listed, run gatepost serve in Terminal instead."
)

SYSTEMD_UNIT = "gatepost.service"

# The unit does not wait for the network, since the recorder keeps retrying each camera.
# It runs the program through `env`, because systemd refuses a program path with a quote in it.
_UNIT_TEMPLATE = """\
[Unit]
Description=Gatepost
RequiresMountsFor={data}
StartLimitIntervalSec=0

[Service]
# Wait for the data folder's disk, so that no empty data folder is made in its place.
ExecStartPre=/usr/bin/env test -e {lock}
ExecStart=/usr/bin/env {command}
{environment}
SyslogIdentifier=gatepost
Restart=always
RestartSec=5
# The server stops its children in order, and restarts any that is killed for lack of memory.
KillMode=mixed
OOMPolicy=continue
TimeoutStopSec={stop_s}
LimitNOFILE={open_files}
NoNewPrivileges=yes

[Install]
WantedBy={target}
"""

PROGRAM = (sys.executable, "-P", "-m", "gatepost")
COPIED_VARIABLES = ("HOME", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "SSL_CERT_FILE")
"""Copied from the shell into the service. They locate the models and the trusted certificates."""
SECRET_VARIABLES = ("HF_ENDPOINT", "HF_TOKEN", "HTTPS_PROXY", "https_proxy")
"""A download may need these, but they are not copied, because they can contain a secret."""
START_TIMEOUT_S = 60


@dataclass(frozen=True, slots=True)
class ServiceSpec:
    """The command that the service runs, and its environment."""

    command: tuple[str, ...]
    data: Path
    variables: Mapping[str, str]
    """Those besides GATEPOST_DATA. They must not be secret, since any user can read them."""

    @property
    def environment(self) -> dict[str, str]:
        return {"GATEPOST_DATA": str(self.data), **self.variables}


class ServiceManager(Protocol):
    """What Gatepost needs from launchd or systemd."""

    @property
    def file(self) -> Path:
        """The path of the plist or unit file."""

    def render(self, spec: ServiceSpec) -> str:
        """Returns the content of the file."""

    def serves(self, data: Path) -> bool:
        """Returns whether the service is installed for this data folder."""

    def check(self) -> None:
        """Raises `CommandError` if this service manager cannot be used now."""

    def enable(self) -> list[str]:
        """Makes the service start by itself. Returns what the owner must still do for that to work."""

    def disable(self) -> None: ...

    def start(self) -> None: ...

    def stop(self) -> None:
        """Stops the service if it is running, and waits until it has stopped."""

    def is_running(self) -> bool: ...

    def console(self, data: Path) -> str:
        """Returns the file or command that shows the service's output."""


def run_command(*command: str) -> subprocess.CompletedProcess[str]:
    """Runs a system command. If it cannot be run or times out, the result has status 127."""
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=2 * STOP_TIMEOUT_S,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 127, "", str(error))


def _run_checked(*command: str) -> None:
    if (done := run_command(*command)).returncode:
        raise CommandError(f"{' '.join(command)} failed: {done.stderr.strip() or done.returncode}", FAILED)


class Launchd:
    """A launchd agent. Unlike a daemon it runs in the owner's session, where macOS can ask about a webcam."""

    def __init__(self) -> None:
        self.file = Path.home() / "Library" / "LaunchAgents" / f"{LAUNCHD_LABEL}.plist"
        self._domain = f"gui/{os.getuid()}"
        self._target = f"{self._domain}/{LAUNCHD_LABEL}"

    def render(self, spec: ServiceSpec) -> str:
        agent = {
            "Label": LAUNCHD_LABEL,
            "ProgramArguments": list(spec.command),
            "EnvironmentVariables": spec.environment,
            "RunAtLoad": True,
            "KeepAlive": True,
            "ExitTimeOut": STOP_TIMEOUT_S,
            "ProcessType": "Interactive",  # Any other kind has its CPU and disk throttled.
            "SoftResourceLimits": {"NumberOfFiles": MAX_OPEN_FILES},
            "StandardOutPath": self.console(spec.data),
            "StandardErrorPath": self.console(spec.data),
        }
        return plistlib.dumps(agent, sort_keys=False).decode()

    def serves(self, data: Path) -> bool:
        if not self.file.exists():
            return False
        try:
            agent = plistlib.loads(self.file.read_bytes())
        except (ValueError, ExpatError) as error:
            raise CommandError(f"{self.file} is damaged; run: gatepost service uninstall") from error
        return bool(agent.get("EnvironmentVariables", {}).get("GATEPOST_DATA") == str(data))

    def check(self) -> None:
        if run_command("launchctl", "print", self._domain).returncode:
            raise CommandError("run this without sudo, as the user who is logged in at the Mac's screen")

    def enable(self) -> list[str]:
        _run_checked("launchctl", "enable", self._target)
        advice = ["It starts when you log in. For it to come back unattended, turn on automatic login."]
        if re.search(r"^\s*autorestart\s+0", run_command("pmset", "-g").stdout, re.MULTILINE):
            advice.append("For the Mac to start after a power cut, run: sudo pmset -a autorestart 1")
        return [*advice, LOCAL_NETWORK_ADVICE]

    def disable(self) -> None:
        """Removing the file is enough."""

    def start(self) -> None:
        if self._is_loaded():
            _run_checked("launchctl", "kickstart", self._target)
        else:
            _run_checked("launchctl", "bootstrap", self._domain, str(self.file))

    def stop(self) -> None:
        # `bootout` may return, even with an error, before the job has gone.
        done = run_command("launchctl", "bootout", self._target)
        deadline = time.monotonic() + STOP_TIMEOUT_S + 5
        while self._is_loaded():
            if time.monotonic() > deadline:
                raise CommandError(f"launchd did not stop {LAUNCHD_LABEL}: {done.stderr.strip()}", FAILED)
            time.sleep(0.2)

    def is_running(self) -> bool:
        return bool(
            re.search(r"^\s*pid = \d", run_command("launchctl", "print", self._target).stdout, re.MULTILINE)
        )

    def console(self, data: Path) -> str:
        return str(data / LOG_FOLDER_NAME / CONSOLE_NAME)

    def _is_loaded(self) -> bool:
        return run_command("launchctl", "print", self._target).returncode == 0


class Systemd:
    """A systemd unit: a user unit, which needs no sudo, or a system unit if the user is root."""

    def __init__(self) -> None:
        self._is_root = os.geteuid() == 0
        self._scope = () if self._is_root else ("--user",)
        self._systemctl = ("systemctl", *self._scope)
        folder = (
            Path("/etc/systemd/system")
            if self._is_root
            else platformdirs.user_config_path("systemd") / "user"
        )
        self.file = folder / SYSTEMD_UNIT

    def render(self, spec: ServiceSpec) -> str:
        return _UNIT_TEMPLATE.format(
            data=_quoted(str(spec.data)),
            lock=_argument(str(spec.data / SERVE_LOCK_NAME)),
            command=" ".join(map(_argument, spec.command)),
            environment="\n".join(_assignment(*each) for each in spec.environment.items()),
            stop_s=STOP_TIMEOUT_S,
            open_files=MAX_OPEN_FILES,
            target="multi-user.target" if self._is_root else "default.target",
        )

    def serves(self, data: Path) -> bool:
        line = os.fsencode(_assignment("GATEPOST_DATA", str(data)))
        return self.file.exists() and line in self.file.read_bytes().splitlines()

    def check(self) -> None:
        if (done := run_command(*self._systemctl, "show-environment")).returncode:
            cause = done.stderr.strip().partition("\n")[0]
            raise CommandError(
                f"systemd does not answer ({cause}). Log in as this user, not through su or sudo; "
                "without systemd, have your own init run gatepost serve"
            )

    def enable(self) -> list[str]:
        _run_checked(*self._systemctl, "daemon-reload")
        _run_checked(*self._systemctl, "enable", SYSTEMD_UNIT)
        if self._is_root:
            return ["It runs as root. Installing it as an ordinary user is safer."]
        user = getpass.getuser()
        if run_command("loginctl", "--no-ask-password", "enable-linger", user).returncode:
            return [
                f"It runs only while you are logged in, until you run: sudo loginctl enable-linger {user}"
            ]
        return []

    def disable(self) -> None:
        _run_checked(*self._systemctl, "disable", SYSTEMD_UNIT)

    def start(self) -> None:
        _run_checked(*self._systemctl, "start", SYSTEMD_UNIT)

    def stop(self) -> None:
        _run_checked(*self._systemctl, "daemon-reload")  # It refuses to stop a unit that it has not read.
        _run_checked(*self._systemctl, "stop", SYSTEMD_UNIT)

    def is_running(self) -> bool:
        return run_command(*self._systemctl, "is-active", SYSTEMD_UNIT).returncode == 0

    def console(self, data: Path) -> str:
        return " ".join(("journalctl", *self._scope, "--unit", SYSTEMD_UNIT))


def _assignment(name: str, value: str) -> str:
    return f"Environment={_quoted(f'{name}={value}')}"


def _argument(word: str) -> str:
    return _quoted(word).replace("$", "$$")


def _quoted(word: str) -> str:
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def service_manager() -> ServiceManager:
    return Launchd() if sys.platform == "darwin" else Systemd()


def service_spec(settings: Settings, options: BindOptions) -> ServiceSpec:
    """Describes a service that runs `serve` as the owner's shell would."""
    if not options.port:
        raise CommandError("--port: a service needs a fixed port")
    variables = {name: os.environ[name] for name in COPIED_VARIABLES if os.environ.get(name)}
    spec = ServiceSpec((*PROGRAM, "serve", *options.as_arguments()), settings.data, variables)
    for text in (*spec.command, *spec.environment.values()):
        if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
            raise CommandError(f"a service cannot use {text!r}, which is not one line of UTF-8")
    return spec


def install_service(
    manager: ServiceManager, settings: Settings, options: BindOptions
) -> tuple[str, list[str]]:
    """Installs and starts the service. Returns the dashboard's address, and notes for the owner."""
    spec, data = service_spec(settings, options), settings.data
    manager.check()
    if manager.file.exists() and not manager.serves(data):
        raise CommandError(f"{manager.file} is for another data folder; run gatepost service uninstall first")
    is_running = manager.file.exists() and manager.is_running()
    if not is_running:
        require_no_server(settings)
    # Test the options before replacing a working service. If that holds the port, test on any free one.
    holds_port = is_running and re.search(rb"--port=%d\b" % options.port, manager.file.read_bytes())
    with open_listener(replace(options, port=0) if holds_port else options, data) as listener:
        url = f"{listener.url.rpartition(':')[0]}:{options.port}"
    notes = [*_save_variables(settings), *_remaining_steps(settings)]
    if manager.file.exists():
        manager.stop()
    make_private_folder(data / LOG_FOLDER_NAME)
    manager.file.parent.mkdir(parents=True, exist_ok=True)
    write_private(manager.file, manager.render(spec).encode())
    manager.file.chmod(0o644)
    notes += manager.enable()
    start_service(manager, settings)
    return url, notes


def require_no_server(settings: Settings) -> None:
    with serve_lock(settings.data, "stop that one first"):
        pass


def start_service(manager: ServiceManager, settings: Settings) -> None:
    """Starts the service, and waits until the server answers."""
    manager.start()
    deadline = time.monotonic() + START_TIMEOUT_S
    while not find_server(settings.data):
        if time.monotonic() > deadline:
            cause = f"the service has not started within {START_TIMEOUT_S} s, and will keep trying"
            raise CommandError(f"{cause}. See: {manager.console(settings.data)}", FAILED)
        time.sleep(0.2)


def _save_variables(settings: Settings) -> Iterator[str]:
    """Saves the shell's GATEPOST_ variables as settings, since the service will not have them."""
    file = SettingsFile(settings.data)
    from_shell = {name: value.strip() for name, value in from_environment().items() if name != "data"}
    values = {
        name: with_absolute_path(name, value)
        for name, value in from_shell.items()
        if name in Settings.model_fields
    }
    if values:
        file.change(values)
        yield f"Saved this shell's {', '.join(sorted(values))} in {file.path}, for the service to read."


def _remaining_steps(settings: Settings) -> Iterator[str]:
    with closing(App(settings)) as app:
        users, engines = app.agent.users.all(), app.agent.engines.all().engines
    for engine in engines:
        if engine.key_variable:
            yield f"The service cannot see {engine.key_variable}. Add {engine.name} again, with --ask-key."
    if unavailable := ", ".join(name for name in SECRET_VARIABLES if os.environ.get(name)):
        yield f"The service cannot see {unavailable}. Download the models here with: gatepost models pull"
    if not users:
        yield "Nobody can log in yet. Run: gatepost user add NAME"
