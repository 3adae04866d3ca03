"""A launchd agent. Unlike a daemon it is in the owner's session, where macOS can ask to allow a webcam."""

import os
import plistlib
import re
import time
from pathlib import Path
from xml.parsers.expat import ExpatError

from gatepost.autostart.starter import STOP_S, Job, ask, tell
from gatepost.errors import FAILED, CommandError
from gatepost.serving.logbook import CONSOLE_NAME, FOLDER_NAME
from gatepost.serving.unattended import OPEN_FILES

LABEL = "local.gatepost.serve"
LOCAL_NETWORK_ADVICE = (
    'If cameras say "No route to host" only under the service, allow Python in System Settings, under '
    "Privacy & Security and Local Network. If it is not listed, run gatepost serve in Terminal instead."
)


class Launchd:
    def __init__(self) -> None:
        self.file = Path.home() / "Library" / "LaunchAgents" / f"{LABEL}.plist"
        self._domain = f"gui/{os.getuid()}"
        self._target = f"{self._domain}/{LABEL}"

    def render(self, job: Job) -> str:
        agent = {
            "Label": LABEL,
            "ProgramArguments": list(job.command),
            "EnvironmentVariables": job.environment,
            "RunAtLoad": True,
            "KeepAlive": True,
            "ExitTimeOut": STOP_S,
            "ProcessType": "Interactive",  # Any other kind has its CPU and disk throttled.
            "SoftResourceLimits": {"NumberOfFiles": OPEN_FILES},
            "StandardOutPath": self.console(job.data),
            "StandardErrorPath": self.console(job.data),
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
        if ask("launchctl", "print", self._domain).returncode:
            raise CommandError("run this without sudo, as the user who is logged in at the Mac's screen")

    def enable(self) -> list[str]:
        tell("launchctl", "enable", self._target)
        advice = ["It starts when you log in. For it to come back unattended, turn on automatic login."]
        if re.search(r"^\s*autorestart\s+0", ask("pmset", "-g").stdout, re.MULTILINE):
            advice.append("For the Mac to start after a power cut, run: sudo pmset -a autorestart 1")
        return [*advice, LOCAL_NETWORK_ADVICE]

    def disable(self) -> None:
        """Removing the file is enough."""

    def start(self) -> None:
        if self._is_loaded():
            tell("launchctl", "kickstart", self._target)
        else:
            tell("launchctl", "bootstrap", self._domain, str(self.file))

    def stop(self) -> None:
        # `bootout` may return, even with an error, before the job has gone.
        done, deadline = ask("launchctl", "bootout", self._target), time.monotonic() + STOP_S + 5
        while self._is_loaded():
            if time.monotonic() > deadline:
                raise CommandError(f"launchd did not stop {LABEL}: {done.stderr.strip()}", FAILED)
            time.sleep(0.2)

    def is_running(self) -> bool:
        return bool(re.search(r"^\s*pid = \d", ask("launchctl", "print", self._target).stdout, re.MULTILINE))

    def console(self, data: Path) -> str:
        return str(data / FOLDER_NAME / CONSOLE_NAME)

    def _is_loaded(self) -> bool:
        return ask("launchctl", "print", self._target).returncode == 0
