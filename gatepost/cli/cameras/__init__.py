"""`gatepost camera`. These commands write only the roster, which a running `serve` follows."""

from gatepost.cli.cameras import layout_commands
from gatepost.cli.cameras.commands import app

__all__ = ["app"]

for name, group in layout_commands.groups().items():
    app.add_typer(group, name=name)
