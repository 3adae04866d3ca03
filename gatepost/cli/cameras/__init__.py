"""`gatepost camera`. A running `serve` follows what these commands write to `cameras.json`."""

from gatepost.cli.cameras import layout_commands
from gatepost.cli.cameras.commands import app
from gatepost.cli.cameras.trust import trust

__all__ = ["app"]

app.command()(trust)
for name, group in layout_commands.groups().items():
    app.add_typer(group, name=name)
