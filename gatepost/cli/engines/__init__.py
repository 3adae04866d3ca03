"""`engine`: the engines of other machines, and sharing this one's."""

import typer

from gatepost.cli.engines import choosing, sharing

app = typer.Typer(help="Use an engine elsewhere, or share this machine's.", rich_markup_mode=None)
app.command()(choosing.add)
app.command("list")(choosing.show)
app.command()(choosing.use)
app.command()(choosing.test)
app.command()(choosing.remove)
app.command()(sharing.serve)
