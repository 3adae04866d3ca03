"""Loads the owner's names for cameras, zones, lines, objects and destinations."""

from collections import defaultdict
from datetime import datetime

from sqlmodel import Session, col, select

from agent.context import AppContext
from agent.db.alert_tables import DestinationRow
from agent.db.cameras import camera_names
from agent.db.tables import ReferenceImageRow
from agent.query.reading import KnownNames, ParseContext
from camera.names import fold

_SERVICES = {
    "tgram": "Telegram",
    "mailto": "Email",
    "pover": "Pushover",
    "pbul": "Pushbullet",
    "discord": "Discord",
    "slack": "Slack",
    "signal": "Signal",
    "gotify": "Gotify",
    "matrix": "Matrix",
    "whatsapp": "WhatsApp",
    "twilio": "SMS",
    "hassio": "Home Assistant",
    "workflow": "Teams",
    "ntfy": "ntfy",
    **dict.fromkeys(("json", "form", "xml"), "Webhook"),
}
"""Services by the scheme of their address. Apprise knows them all, but takes a second to import."""


def load_parse_context(ctx: AppContext, session: Session, now: datetime) -> ParseContext:
    """Loads the names that a sentence or a form may use, and the site's calendar."""
    zones = defaultdict[str, tuple[str, ...]](tuple)
    lines = defaultdict[str, tuple[str, ...]](tuple)
    configs = ctx.camera_configs().values()
    for config in configs:
        for zone in config.layout.zones:
            zones[zone.name] += (config.name,)
        for line in config.layout.lines:
            lines[line.name] += (config.name,)
    all_names = [*camera_names(session).values(), *(each.name for each in configs)]
    cameras = tuple({fold(name): name for name in all_names}.values())
    named = select(ReferenceImageRow.folded_name, ReferenceImageRow.name)
    things = dict(session.exec(named.order_by(col(ReferenceImageRow.id).desc())).all())
    names = KnownNames(
        cameras,
        dict(zones),
        dict(lines),
        tuple(things[key] for key in sorted(things)),
        _destinations(session),
    )
    return ParseContext(names, now, ctx.calendar, any(not each.is_folder for each in configs))


def service_name(url: str) -> str:
    """Returns the name of a destination's service, such as "Telegram", or else its address's scheme."""
    scheme = url.partition("://")[0].lower()
    return _SERVICES.get(scheme) or _SERVICES.get(scheme.removesuffix("s"), scheme)


def _destinations(session: Session) -> dict[str, tuple[int, ...]]:
    """Returns the ids of destinations by name and by service. A name hides a service of that name."""
    rows = session.exec(select(DestinationRow).order_by(col(DestinationRow.id))).all()
    own_names = {fold(row.name) for row in rows if row.name}
    found = defaultdict[str, tuple[int, ...]](tuple)
    for row in rows:
        if row.name:
            found[row.name] += (row.id,)
        if fold(service := service_name(row.shown_url)) not in own_names:
            found[service] += (row.id,)
    return dict(found)
