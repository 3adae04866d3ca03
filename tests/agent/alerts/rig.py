from dataclasses import replace
from datetime import timedelta

import pytest

from agent.alerts.engine import ConditionVerifier, RuleEngine
from agent.notifications.dispatcher import Dispatcher
from camera.types import Box, EventReport, TrackPoint
from tests.agent.fakes import START, add_rule, make_event
from tests.agent.live import PORCH, T0, LiveRig, at
from tests.support.webhook_server import WebhookServer

YARD = PORCH.model_copy(update={"name": "Yard"})
EDGE, MIDDLE, FAR_EDGE = Box(0, 0.2, 0.2, 0.8), Box(0.4, 0.2, 0.6, 0.8), Box(0.8, 0.2, 1, 0.8)


class AlertRig(LiveRig):
    """The threads that raise and send alerts, stepped by the test."""

    def __init__(self, site, agent, receiver):
        super().__init__(site, agent, PORCH, YARD)
        self.receiver, self.engine = receiver, RuleEngine(agent._ctx)
        self.dispatcher = Dispatcher(agent._ctx, "http://127.0.0.1:8420")
        agent.destinations.add(receiver.url)

    def add_rule(self, text):
        return add_rule(self.agent, text)

    def add_event(
        self, start_s, label="person", *, frames=("grey",), crop="grey", camera=PORCH, final=True, **track
    ):
        """Stores a ten-second event, whose track crosses the frame unless `boxes` is given."""
        made = make_event(T0 + start_s, T0 + start_s + 10, label, frames=frames, crop=crop)
        path = tuple(
            TrackPoint(T0 + start_s + 9 * n, box)
            for n, box in enumerate(track.pop("boxes", (EDGE, FAR_EDGE)))
        )
        self.site.now = at(start_s + 10)
        self.report(
            EventReport(
                camera.key, replace(made, tracks=(replace(made.tracks[0], path=path, **track),)), final
            )
        )
        self.engine.evaluate_pending()

    def verify(self):
        list(ConditionVerifier(self.agent._ctx, self.site.models).steps())

    def advance(self, seconds=2):
        """Advances the clock, and returns the titles of all messages sent so far."""
        self.site.now += timedelta(seconds=seconds)
        self.engine.expire_verifications()
        self.dispatcher.send_due()
        for thread in self.dispatcher._threads.values():
            thread.join()
        return self.receiver.titles

    @property
    def alerts(self):
        return self.agent.alerts.all()[::-1]


@pytest.fixture
def receiver():
    with WebhookServer() as running:
        yield running


@pytest.fixture
def rig(site, agent, receiver):
    site.now = START
    return AlertRig(site, agent, receiver)
