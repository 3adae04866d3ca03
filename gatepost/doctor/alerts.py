"""Lists where alerts go. What is wrong with that is in the health report."""

from collections.abc import Iterator
from contextlib import closing

from gatepost.doctor.check import Check
from gatepost.local import LocalService
from gatepost.settings import Settings


def alerts(settings: Settings) -> Iterator[Check]:
    with closing(LocalService(settings)) as service:
        destinations, (broker, _) = service.agent.destinations.all(), service.agent.destinations.broker()
    for each in destinations:
        yield Check(
            "alerts", "ok", f"{each.url}: {each.pending} waiting, {each.failed} failed in the last week"
        )
    if broker:
        yield Check("MQTT", "ok", broker)
