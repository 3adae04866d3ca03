"""Installs the service so that it runs as `serve` would in the owner's shell."""

import os
import re
import sys
import time
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from common.files import make_private_folder, write_private
from gatepost.autostart.starter import Job, Starter
from gatepost.control.address import find_listener
from gatepost.errors import FAILED, CommandError
from gatepost.local import LocalService
from gatepost.serving.door import Listening, open_door
from gatepost.serving.locks import only_serve
from gatepost.serving.logbook import FOLDER_NAME
from gatepost.settings import Settings
from gatepost.settings.file import SettingsFile
from gatepost.settings.loading import anchored, from_environment

PROGRAM = (sys.executable, "-P", "-m", "gatepost")
CARRIED = ("HOME", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "SSL_CERT_FILE")
"""A service has none of the shell's variables, and these say where the models are and whom to trust."""
NOT_CARRIED = ("HF_ENDPOINT", "HF_TOKEN", "HTTPS_PROXY", "https_proxy")
"""A download may need these, but they can hold a secret."""
START_S = 60


def job_for(settings: Settings, listening: Listening) -> Job:
    if not listening.port:
        raise CommandError("--port: a service needs a fixed port")
    variables = {name: os.environ[name] for name in CARRIED if os.environ.get(name)}
    job = Job((*PROGRAM, "serve", *listening.as_arguments()), settings.data, variables)
    for text in (*job.command, *job.environment.values()):
        if any(unicodedata.category(letter) in ("Cc", "Cs") for letter in text):
            raise CommandError(f"a service cannot use {text!r}, which is not one line of UTF-8")
    return job


def install(starter: Starter, settings: Settings, listening: Listening) -> tuple[str, list[str]]:
    """Returns the dashboard's address, and what the owner should know."""
    job, data = job_for(settings, listening), settings.data
    starter.check()
    if starter.file.exists() and not starter.serves(data):
        raise CommandError(f"{starter.file} is for another data folder; run gatepost service uninstall first")
    is_running = starter.file.exists() and starter.is_running()
    if not is_running:
        refuse_other_serve(settings)
    # A mistake in the options must not cost the owner a service that works. That one holds its port.
    holds_port = is_running and re.search(rb"--port=%d\b" % listening.port, starter.file.read_bytes())
    with open_door(replace(listening, port=0) if holds_port else listening, data) as door:
        url = f"{door.url.rpartition(':')[0]}:{listening.port}"
    notes = [*_save_variables(settings), *_left_to_do(settings)]
    if starter.file.exists():
        starter.stop()
    make_private_folder(data / FOLDER_NAME)
    starter.file.parent.mkdir(parents=True, exist_ok=True)
    write_private(starter.file, starter.render(job).encode())
    starter.file.chmod(0o644)
    notes += starter.enable()
    start(starter, settings)
    return url, notes


def refuse_other_serve(settings: Settings) -> None:
    with only_serve(settings.data, "stop that one first"):
        pass


def start(starter: Starter, settings: Settings) -> None:
    """Returns once it answers."""
    starter.start()
    deadline = time.monotonic() + START_S
    while not find_listener(settings.data):
        if time.monotonic() > deadline:
            cause = f"the service has not come up in {START_S} s, and is left to keep trying"
            raise CommandError(f"{cause}. See: {starter.console(settings.data)}", FAILED)
        time.sleep(0.2)


def _save_variables(settings: Settings) -> Iterator[str]:
    file = SettingsFile(settings.data)
    typed = {name: value.strip() for name, value in from_environment().items() if name != "data"}
    values = {name: anchored(name, value) for name, value in typed.items() if name in Settings.model_fields}
    if values:
        file.change(values)
        yield f"This shell's {', '.join(sorted(values))} went into {file.path}, where the service reads them."


def _left_to_do(settings: Settings) -> Iterator[str]:
    with closing(LocalService(settings)) as service:
        users, engines = service.agent.users.all(), service.agent.engines.all().engines
    for engine in engines:
        if engine.key_variable:
            yield f"The service cannot see {engine.key_variable}. Add {engine.name} again, with --ask-key."
    if unseen := ", ".join(name for name in NOT_CARRIED if os.environ.get(name)):
        yield f"The service cannot see {unseen}. Fetch the models from this shell: gatepost models pull"
    if not users:
        yield "Nobody can log in yet. Run: gatepost user add NAME"
