"""Review's filter bar: the parameters in its URL, and the filter that they make."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta, tzinfo
from typing import Annotated
from urllib.parse import urlencode

from fastapi import Depends
from pydantic import Field

from agent.alerts.schemas import AlertState
from agent.browsing.listing import Listing
from agent.query.calendar import DAY, local_to_utc
from agent.query.describe import describe_filter, without_part
from agent.query.filter import Filter
from agent.query.options import with_options, write_filter
from agent.service import Agent
from agent.validation import validate_time
from camera.types import Label
from common.text import format_datetime
from web.context import Context
from web.pages.filter_options import filter_options
from web.pages.rendering import Blank

HOUR = timedelta(hours=1)


@dataclass
class ReviewParams:
    """The parameters of Review's URL. `filter` is the JSON of what the other controls cannot show."""

    q: str = ""
    camera: Blank[str] = None
    label: Blank[Label] = None
    day: Blank[date] = None
    hour: Blank[Annotated[int, Field(ge=0, le=23)]] = None
    protected: Blank[bool] = None
    state: Blank[AlertState] = None
    filter: str = ""
    cursor: Blank[str] = None


@dataclass(frozen=True, slots=True)
class FilterBar:
    """The values of the bar's own controls, and the rest of the filter."""

    chosen: ReviewParams
    rest: Filter
    zone: tzinfo

    @property
    def listing(self) -> Listing:
        chosen, (start, end) = self.chosen, _bounds(self.chosen.day, self.chosen.hour, self.zone)
        cameras, labels = [chosen.camera] if chosen.camera else [], [chosen.label] if chosen.label else []
        return Listing(with_options(self.rest, cameras, labels, start, end), chosen.protected or None, start)

    def values(self, agent: Agent) -> dict[str, object]:
        """Returns what the templates of the lists need."""
        chosen, listing = self.chosen, self.listing
        start, end = _bounds(chosen.day, chosen.hour, self.zone)
        shared = {"camera": chosen.camera, "label": chosen.label, "protected": listing.protected}
        own = shared | {"q": chosen.q, "day": chosen.day, "hour": chosen.hour, "state": chosen.state}
        parts = describe_filter(self.rest, self.zone)
        cameras = agent.camera_names()
        return {
            "chosen": chosen,
            "is_filtered": bool(listing != Listing() or chosen.state or chosen.q),
            "cameras": list(dict.fromkeys([*cameras, chosen.camera]))
            if cameras and chosen.camera
            else cameras,
            "labels": list(Label),
            "rest": self.rest,
            "chips": [(part, _query(own, without_part(self.rest, part))) for part in parts],
            "whole_filter": write_filter(listing.filter) or "{}",
            "mode_note": _mode_note(agent) if listing.filter.mode else "",
            "options": filter_options(agent),
            "csv_url": f"/api/events.csv?{_query(shared | {'start': start, 'end': end}, self.rest)}",
        }


def _read_bar(context: Context, chosen: Annotated[ReviewParams, Depends()]) -> FilterBar:
    """Moves what the bar's own controls can show from `filter` to them."""
    zone, rest = context.agent.zone, context.agent.read_filter(chosen.filter)
    if len(rest.cameras) == 1 and not (rest.except_cameras or chosen.camera):
        chosen, rest = replace(chosen, camera=rest.cameras[0]), rest.changed(cameras=())
    if len(rest.labels) == 1 and not (rest.except_labels or chosen.label):
        chosen, rest = replace(chosen, label=rest.labels[0]), rest.changed(labels=(), together=False)
    if len(rest.periods) == 1 and not (rest.except_periods or chosen.day):
        [period] = rest.periods
        day = period.start and period.start.astimezone(zone).date()
        if (period.start, period.end) == _bounds(day, None, zone) and not (
            period.whole_days and rest.is_weekly
        ):
            chosen, rest = replace(chosen, day=day, hour=None), rest.changed(periods=())
    return FilterBar(replace(chosen, filter=write_filter(rest)), rest, zone)


FilterBarParams = Annotated[FilterBar, Depends(_read_bar)]


def _mode_note(agent: Agent) -> str:
    if (since := agent.browsing.mode_known_since()) is None:
        return ""
    return f"Home and away are recorded only since {format_datetime(since)}. Nothing earlier is shown."


def _bounds(day: date | None, hour: int | None, zone: tzinfo) -> tuple[datetime | None, datetime | None]:
    if day is None:
        return None, None
    validate_time(datetime(day.year, day.month, day.day, tzinfo=zone), zone)
    since, length = (0 * DAY, DAY) if hour is None else (hour * HOUR, HOUR)
    return local_to_utc(day, since, zone), local_to_utc(day, since + length, zone)


def _query(values: Mapping[str, object], rest: Filter) -> str:
    given = {**values, "filter": write_filter(rest)}
    return urlencode({name: value for name, value in given.items() if value not in (None, "")})
