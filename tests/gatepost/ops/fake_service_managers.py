"""Fakes of `launchctl` and `systemctl`, which really run the command in the installed file.

Run as `python fake_service_managers.py FOLDER PROGRAM ARGUMENT...`. FOLDER holds the job's process id and
each call made.
"""

import os
import plistlib
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

folder, program, *arguments = sys.argv[1:]
PID = Path(folder) / "pid"


def is_running():
    try:
        return psutil.Process(int(PID.read_text())).status() != psutil.STATUS_ZOMBIE
    except (FileNotFoundError, psutil.NoSuchProcess):
        return False


def start(command, environment, console):
    if not is_running():
        with Path(console).open("a") as out:
            environment["PYTHONPATH"] = str(Path(__file__).parents[3])
            job = subprocess.Popen(command, env=environment, cwd="/", stdout=out, stderr=out)
        PID.write_text(str(job.pid))


def stop():
    if is_running():
        os.kill(int(PID.read_text()), signal.SIGTERM)


def launchctl(verb, target, file=None):
    if verb == "bootstrap":
        if is_running():
            sys.exit("Bootstrap failed: 5: Input/output error")
        agent = plistlib.loads(Path(file).read_bytes())
        start(agent["ProgramArguments"], agent["EnvironmentVariables"], agent["StandardErrorPath"])
    elif verb == "bootout":
        stop()
        sys.exit("Boot-out failed: 36: Operation now in progress")
    elif verb == "print" and target.count("/") == 2:
        print(f"\tpid = {PID.read_text()}") if is_running() else sys.exit(113)


def systemctl(scope, verb, unit=None):
    assert scope == "--user"
    if verb == "start":
        text = (Path(os.environ["XDG_CONFIG_HOME"]) / "systemd/user" / unit).read_text().replace("%%", "%")
        lines = [line.split("=", 1) for line in text.splitlines() if "=" in line]
        variables = dict(shlex.split(value)[0].split("=", 1) for key, value in lines if key == "Environment")
        subprocess.run(shlex.split(dict(lines)["ExecStartPre"].replace("$$", "$")), check=True)
        start(shlex.split(dict(lines)["ExecStart"]), variables, Path(folder) / "journal")
    elif verb == "stop":
        stop()
        while is_running():
            time.sleep(0.05)
    elif verb == "is-active":
        sys.exit(0 if is_running() else 3)


with (Path(folder) / "calls").open("a") as calls:
    print(program, *arguments, file=calls)
if program == "pmset":
    print("System-wide power settings:\n autorestart          0")
elif program == "loginctl":
    sys.exit("Could not enable linger: Access denied")
else:
    {"launchctl": launchctl, "systemctl": systemctl}[program](*arguments)
