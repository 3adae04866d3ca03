"""`worker`."""

from typing import Annotated

from typer import Option

from gatepost.cli import common, terminal
from gatepost.cli.common import Json
from gatepost.errors import CommandError


def worker(
    name: Annotated[str | None, Option("--name", metavar="NAME", help="As the System page shows it.")] = None,
    as_json: Json = False,
) -> None:
    """Run the models for another Gatepost, through the broker that GATEPOST_BROKER_URL names."""
    import os
    import re
    import socket

    from gatepost.settings import WorkerSettings

    settings = common.start()
    if settings.broker_url is None:
        raise CommandError("set GATEPOST_BROKER_URL, as in redis://:PASSWORD@HOST:6379/0")
    if name is not None and not re.fullmatch(r"[\w.-]{1,60}", name):
        raise CommandError("--name takes up to 60 letters, digits, dots and hyphens")
    from gatepost.cluster.worker import run_worker

    whole = f"{name or os.getpid()}@{socket.gethostname()}"

    def tell() -> None:
        terminal.show_json({"name": whole}) if as_json else terminal.show_text(f"{whole} is ready for work.")

    run_worker(
        WorkerSettings.model_construct(**dict(settings)), settings.broker_url.get_secret_value(), whole, tell
    )
