"""`engine serve`: the model and its API in one process, with no cameras."""

import logging
from collections.abc import Callable
from contextlib import closing

from gatepost.control.address import find_listener
from gatepost.engine import TEND_EVERY_S, LocalEngine
from gatepost.errors import CommandError
from gatepost.local import LocalService
from gatepost.serving.door import Listening, Opening, open_door
from gatepost.serving.http import running
from gatepost.serving.signals import signals
from gatepost.serving.unattended import preventing_sleep, raise_open_file_limit
from gatepost.settings import Settings
from web.app import create_app
from web.context import Dashboard

log = logging.getLogger(__name__)


def serve_alone(settings: Settings, listening: Listening, on_ready: Callable[[Opening], None]) -> None:
    """It only reads the store, for tokens, so other commands go on working. It returns after a signal."""
    if find_listener(settings.data):
        raise CommandError("gatepost serve is running, and already shares its model under /v1")
    with closing(LocalService(settings, write=True)) as service:  # So that there is a store to read.
        if not service.agent.keys.all("token"):
            log.warning("Clients need a token. Make one with: gatepost token create NAME --role viewer")
    raise_open_file_limit()
    with (
        preventing_sleep(),
        closing(LocalService(settings)) as service,
        open_door(listening, settings.data) as door,
    ):
        engine, certificate = service.engine, door.certificate
        assert isinstance(engine, LocalEngine)
        shared = Dashboard(
            service.agent,
            None,
            settings.timezone,
            door.url,
            door.names,
            chats=engine.guests,
            picture_hosts=settings.picture_hosts,
        )
        with running(create_app(shared), door.listener, certificate), signals() as wait_for_signal:
            on_ready(door.opening("/v1"))
            while not wait_for_signal(TEND_EVERY_S):
                engine.tend()
            shared.stopping.set()
