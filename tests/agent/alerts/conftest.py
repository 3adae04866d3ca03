from dataclasses import replace
from datetime import timedelta

import pytest

from agent.alerts.engine import ConditionVerifier, RuleEngine
from agent.notifications.dispatcher import Dispatcher
from camera.types import Box, EventReport, TrackPoint
from tests.agent.fakes import START, make_event
from tests.agent.live import PORCH, T0, LiveRig, at
from tests.support.webhook_server import WebhookServer

YARD = PORCH.model_copy(update={"name": "Yard"})
EDGE, MIDDLE, FAR_EDGE = Box(0, 0.2, 0.2, 0.8), Box(0.4, 0.2, 0.6, 0.8), Box(0.8, 0.2, 1, 0.8)


class Watch(LiveRig):
    """The threads that raise and send alerts, played by hand."""

    def __init__(self, site, agent, receiver):
        super().__init__(site, agent, PORCH, YARD)
        self.receiver, self.sentinel = receiver, RuleEngine(agent._ctx)
        self.courier = Dispatcher(agent._ctx, "http://127.0.0.1:8420")
        agent.destinations.add(receiver.url)

    def rule(self, text):
        return self.agent.rules.accept(self.agent.rules.propose(text))

    def see(
        self, start_s, label="person", *, frames=("grey",), crop="grey", camera=PORCH, final=True, **track
    ):
        """Ten seconds, from one edge to the other unless `boxes` says otherwise."""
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
        self.sentinel.evaluate_pending()

    def check(self):
        list(ConditionVerifier(self.agent._ctx, self.site.models).steps())

    def wait(self, seconds=2):
        """Returns the titles of all that has been sent by then."""
        self.site.now += timedelta(seconds=seconds)
        self.sentinel.expire_verifications()
        self.courier.send_due()
        for thread in self.courier._threads.values():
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
def watch(site, agent, receiver):
    site.now = START
    return Watch(site, agent, receiver)
