"""Checks the names of cameras, zones and lines in a filter against those that the site has."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from agent.errors import BadInput
from agent.query.filter import Filter
from agent.query.question import Question
from agent.query.reading import KnownNames
from camera.names import fold
from common.text import format_list

_Form = TypeVar("_Form", bound=Filter)


def resolve_names(form: _Form, known: KnownNames) -> _Form:
    """Returns the form with its cameras, zones and lines spelt as the site spells them.

    Raises `BadInput` if one does not exist, or if a zone or line is on none of the form's cameras.
    """
    form = form.changed(
        cameras=_spell(form.cameras, known.cameras, "camera"),
        except_cameras=_spell(form.except_cameras, known.cameras, "camera"),
        zones=_spell(form.zones, known.zones, "zone"),
        except_zones=_spell(form.except_zones, known.zones, "zone"),
        lines=_spell(form.lines, known.lines, "line"),
    )
    _require_on_cameras(form, form.zones, known.zones, "zone")
    _require_on_cameras(form, form.lines, known.lines, "line")
    if form.except_cameras and not form.selected_cameras(known.cameras):
        raise BadInput("every camera is excepted, so nothing could match")
    if form.zones and set(form.zones) <= set(form.except_zones):
        raise BadInput("every chosen zone is also excepted, so nothing could match")
    if isinstance(form, Question) and isinstance(form.versus, Filter):
        return form.changed(versus=resolve_names(form.versus, known))
    return form


def watching_cameras(form: Filter, known: KnownNames) -> tuple[str, ...]:
    """Returns the cameras on which something can match: the selected ones that have the zones and lines."""
    cameras = tuple(filter(form.has_camera, known.cameras))
    for names, owners in ((form.zones, known.zones), (form.lines, known.lines)):
        if having := {fold(camera) for name in names for camera in owners.get(name, ())}:
            cameras = tuple(camera for camera in cameras if fold(camera) in having)
    return cameras


def _spell(names: Iterable[str], known: Iterable[str], kind: str) -> list[str]:
    """Returns the known spellings of the names. Two cameras may spell one zone differently."""
    known, spelt = list(known), []
    for name in names:
        if not (found := [name] if name in known else [each for each in known if fold(each) == fold(name)]):
            others = f"; there are: {', '.join(known)}" if known else ""
            raise BadInput(f"no {kind} is named {name}{others}")
        spelt += found
    return spelt


def _require_on_cameras(
    form: Filter, names: Iterable[str], owners: Mapping[str, tuple[str, ...]], kind: str
) -> None:
    usable = {fold(name) for name in names if any(map(form.has_camera, owners[name]))}
    for name in names:
        if fold(name) not in usable:
            raise BadInput(f"the {kind} {name} is on {format_list(owners[name])}, which is not chosen")
