"""The commands that add, list and remove what is drawn on a camera's picture."""

from typing import Annotated, Literal

import typer
from typer import Argument

from gatepost.cli.common import Json, start

Part = Literal["zones", "lines", "ignore", "privacy"]

Camera = Annotated[str, Argument(metavar="CAMERA", help="The camera's name.")]
Name = Annotated[str, Argument(metavar="NAME", help="What to call it.")]
Points = Annotated[
    list[str], Argument(metavar="X,Y...", help="Points from 0,0 (top left) to 1,1 (bottom right).")
]

_OUTLINE = "Give the corners of its outline in order, or two opposite corners of a rectangle."
_ENDS = "Give its start and its end. Walking from one to the other, 'in' is to the right."


def groups() -> dict[str, typer.Typer]:
    return {
        "zone": _group("zones", "zone", "Named areas: tracks record entering them, and how long they stay."),
        "line": _group("lines", "line", "Counting lines: tracks record crossing them, and which way."),
        "ignore": _group("ignore", "ignore mask", "Areas in which nothing is tracked."),
        "privacy": _group("privacy", "privacy mask", "Areas that are blacked out of every picture."),
    }


def _group(part: Part, noun: str, purpose: str) -> typer.Typer:
    group = typer.Typer(help=purpose, rich_markup_mode=None)

    # Or a negative coordinate would be called an unknown option.
    @group.command(
        help=f"Add one {noun}. {_ENDS if part == 'lines' else _OUTLINE}",
        context_settings={"ignore_unknown_options": True},
    )
    def add(camera: Camera, name: Name, points: Points, as_json: Json = False) -> None:
        from gatepost.cli.cameras.layout import Shapes

        shapes = Shapes(start().data, camera, part, noun)
        shapes.add(name, points)
        shapes.show(as_json=as_json)

    @group.command("list", help=f"List a camera's {noun}s.")
    def list_shapes(camera: Camera, as_json: Json = False) -> None:
        from gatepost.cli.cameras.layout import Shapes

        Shapes(start().data, camera, part, noun).show(as_json=as_json)

    @group.command(help=f"Remove one {noun}.")
    def remove(camera: Camera, name: Name, as_json: Json = False) -> None:
        from gatepost.cli.cameras.layout import Shapes

        shapes = Shapes(start().data, camera, part, noun)
        shapes.remove(name)
        shapes.show(as_json=as_json)

    return group
