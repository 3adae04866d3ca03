"""The owner's names, which a question or a rule may use."""

from collections import defaultdict
from datetime import datetime

from sqlmodel import Session

from agent.ask.reading.places import Names
from agent.ask.reading.setting import Setting
from agent.search.named_things import list_names
from agent.site import Site
from agent.store.cameras import camera_names
from camera.names import fold


def read_setting(site: Site, session: Session, now: datetime) -> Setting:
    zones, lines, configs = (
        defaultdict[str, tuple[str, ...]](tuple),
        defaultdict[str, tuple[str, ...]](tuple),
        site.configs(),
    )
    for config in configs.values():
        for zone in config.layout.zones:
            zones[zone.name] += (config.name,)
        for line in config.layout.lines:
            lines[line.name] += (config.name,)
    every = [*camera_names(session).values(), *(each.name for each in configs.values())]
    cameras = tuple({fold(name): name for name in every}.values())
    names = Names(cameras, zones, lines, tuple(each.name for each in list_names(session)))
    return Setting(names, now, site.zone, any(not each.is_folder for each in configs.values()))
