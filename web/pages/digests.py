"""The page of digests, with the activity by hour and day."""

from typing import Annotated

from fastapi import Query, Response

from agent.browsing.wanted import Wanted
from agent.results import Figure
from camera.labels import Label
from web.context import Context
from web.guards.access import page_routes
from web.pages.rendering import Blank, render

routes = page_routes()

NUM_SHOWN = 10


@routes.get("/digests")
def digests(
    context: Context,
    camera: Blank[str] = None,
    label: Blank[Label] = None,
    days: Annotated[int, Query(ge=1, le=31)] = 7,
) -> Response:
    agent = context.agent
    activity = agent.browser.activity(Wanted(camera, label), context.now().date(), days)
    schedules = [each for each in agent.schedules.all(NUM_SHOWN) if each.schedule.job == "digest"]
    runs = sorted(
        ((s, run) for s in schedules for run in s.runs), key=lambda each: each[1].start, reverse=True
    )
    values = {
        "activity": activity[::-1],
        "most": max(count for day in activity for count in day.hours),
        "by_hour": [
            Figure(label=f"{h:02}:00", count=sum(day.hours[h] for day in activity)) for h in range(24)
        ],
        "by_day": [Figure(label=f"{each.day:%a} {each.day.day}", count=sum(each.hours)) for each in activity],
        "schedules": schedules,
        "runs": runs[:NUM_SHOWN],
        "cameras": agent.cameras(),
        "labels": list(Label),
        "chosen": {"camera": camera, "label": label, "days": days},
    }
    return render(context, "digests.html", values)
