"""`serve` and `demo`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from gatepost.cli import common, terminal
from gatepost.cli.common import Json

if TYPE_CHECKING:
    from gatepost.serving.door import Opening

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8420
DASHBOARD = "The dashboard"

Port = Annotated[int, Option(min=0, max=65535, metavar="N", help="The port; 0 picks a free one.")]
Host = Annotated[str, Option(metavar="H", help="0.0.0.0 lets other machines in.")]
Names = Annotated[
    list[str] | None, Option("--name", metavar="NAME", help="A host name to answer to. It can be repeated.")
]
Tls = Annotated[bool, Option("--tls", help="Use HTTPS, with a certificate made for this machine.")]
Certificate = Annotated[Path | None, Option(metavar="FILE", help="Use HTTPS, with your own PEM file.")]
Key = Annotated[Path | None, Option(metavar="FILE", help="Its key, if that is in another.")]


def serve(
    host: Host = DEFAULT_HOST,
    port: Port = DEFAULT_PORT,
    name: Names = None,
    tls: Tls = False,
    tls_cert: Certificate = None,
    tls_key: Key = None,
    as_json: Json = False,
) -> None:
    """Record and watch the cameras, and run the dashboard."""
    from dataclasses import asdict

    from gatepost.serving import start
    from gatepost.serving.door import Listening

    listening = Listening(host, port, tuple(name or ()), tls, tls_cert, tls_key)
    start.serve(
        common.start(), listening, (lambda at: terminal.show_json(asdict(at))) if as_json else announce
    )


def demo(
    video: Annotated[Path | None, Argument(metavar="VIDEO", help="Use this, not the sample.")] = None,
    port: Port = 0,
) -> None:
    """Analyse a sample, ask about it, and open the dashboard."""
    import sys

    from gatepost.cli.tour import run_tour, throwaway_data
    from gatepost.serving import start
    from gatepost.serving.door import Listening

    with throwaway_data(common.start()) as settings:
        if status := run_tour(settings, video):
            raise typer.Exit(status)
        if sys.stdin.isatty() and sys.stdout.isatty():
            start.serve(settings, Listening(DEFAULT_HOST, port), announce)


def announce(opening: Opening, what: str = DASHBOARD) -> None:
    lines = [f"{what} is at {opening.url} (Ctrl-C stops it)."]
    if opening.fingerprint:
        lines.append(f"Its certificate's SHA-256 is {opening.fingerprint}")
    if opening.ca_fingerprint:
        lines.append(f"Its certificate authority's SHA-256 is {opening.ca_fingerprint}")
        if what == DASHBOARD:
            lines.append(f"To have a device trust it, open {opening.url}/certificate on that device.")
    if opening.setup_url:
        lines += ["Open this one-time link to create the admin:", opening.setup_url]
    terminal.show_text("\n".join(lines))
