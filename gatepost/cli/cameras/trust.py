"""`gatepost camera trust`, which accepts a camera's changed TLS certificate."""

import sys
from typing import Annotated

import typer
from typer import Option

from gatepost.cli import terminal
from gatepost.cli.cameras.commands import Name
from gatepost.cli.common import Json, start
from gatepost.errors import FAILED, CommandError


def trust(
    name: Name,
    fingerprint: Annotated[
        str | None, Option(metavar="SHA256", help="Accept only this certificate, without asking.")
    ] = None,
    yes: Annotated[bool, Option("--yes", help="Accept the new certificate without asking.")] = False,
    as_json: Json = False,
) -> None:
    """Accept a camera's new TLS certificate."""
    from agent.cameras.certificates import CertificateService
    from camera.live.roster import Roster
    from gatepost.cli.cameras import choices

    data = start().data
    camera, service = Roster(data).get(choices.read_name(name)), CertificateService(data)
    failures = service.refresh(camera)
    pinned = service.pinned(camera).certificates
    offered = [each.new_fingerprint for each in pinned if each.new_fingerprint]
    if failures and not offered and len(failures) == len(pinned):
        raise CommandError(failures[0], FAILED)
    tell = terminal.note if as_json else terminal.show_text
    for failure in failures:
        terminal.warn(failure)
    for each in pinned:
        tell(f"{each.address}, SHA-256 fingerprint")
        tell(f"  Trusted: {each.fingerprint}")
        if each.new_fingerprint:
            tell(f"  New:     {each.new_fingerprint}")
    if offered and fingerprint is None and not yes:
        _confirm()
    for chosen in offered if fingerprint is None else [fingerprint]:
        service.trust(camera, chosen)
    if offered:
        tell(f"Accepted. `gatepost serve` connects to {camera.name} again, with no restart needed.")
    elif pinned:
        tell(f"The certificate of {camera.name} has not changed.")
    else:
        tell(f"{camera.name} has no pinned certificate. One is pinned at its first encrypted connection.")
    if as_json:
        terminal.show_json(service.pinned(camera).model_dump(mode="json"))


def _confirm() -> None:
    terminal.note(
        "Accept it only if you reset, updated or replaced the camera. "
        "Otherwise another device may be posing as the camera, to get its password."
    )
    if not sys.stdin.isatty():
        raise CommandError("Nothing was accepted. Add --yes to accept it.")
    if not typer.confirm("Accept the new certificate?", default=False, err=True):
        raise typer.Exit(FAILED)
