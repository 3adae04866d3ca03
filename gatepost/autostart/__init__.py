"""Has the system start `serve`, and start it again: launchd on a Mac, and systemd on Linux."""

import sys

from gatepost.autostart.launchd import Launchd
from gatepost.autostart.starter import Starter
from gatepost.autostart.systemd import Systemd

__all__ = ["Starter", "this_machines"]


def this_machines() -> Starter:
    return Launchd() if sys.platform == "darwin" else Systemd()
