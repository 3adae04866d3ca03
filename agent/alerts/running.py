"""Starts and stops the threads that raise and send alerts."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from agent.alerts.conditions import Checker
from agent.alerts.sentinel import Sentinel
from agent.delivery.courier import Courier
from agent.delivery.describing import describe_in_time
from agent.delivery.mqtt import Bridge
from agent.engines.entries import Task
from agent.health.monitor import HealthMonitor
from agent.jobs.executor import Executor
from agent.periodic import Periodic
from agent.site import Site

ROUND_S = 1.0
SEND_EVERY_S = 0.25


@contextmanager
def run_alerts(
    site: Site, executor_for: Callable[[Task], Executor], link: str | None, monitor: HealthMonitor
) -> Iterator[Callable[[], None]]:
    """Yields what to call when an event has been stored. No thread that sends ever waits for a model."""
    stop, sentinel, checker = threading.Event(), Sentinel(site), Checker(site, executor_for("check"))
    describer = executor_for("describe")

    def judge() -> None:
        sentinel.judge_arrivals()
        sentinel.end_waiting()
        for each in (checking, describing, bridging):
            each.wake()

    def check() -> None:
        for _ in checker.steps():
            if stop.is_set():
                return

    with ExitStack() as stack:
        courier, bridge = (
            stack.enter_context(Courier(site, link)),
            stack.enter_context(Bridge(site, monitor.report)),
        )
        judging = Periodic("applying rules", judge, ROUND_S)
        checking = Periodic("checking conditions", check, ROUND_S, may_be_left=True)
        describing = Periodic(
            "describing alerts", lambda: describe_in_time(site, describer), ROUND_S, may_be_left=True
        )
        bridging = Periodic("publishing to MQTT", bridge.publish, ROUND_S)
        reporting = Periodic("publishing health to MQTT", bridge.publish_health, 2 * ROUND_S)
        sending = Periodic("sending alerts", courier.send_due, SEND_EVERY_S)
        monitor.watch_task(judging, "destinations", "error")
        monitor.watch_task(sending, "destinations", "error")
        monitor.watch_task(checking, "models", "warning")
        for each in (checking, describing, bridging, reporting, sending, judging):
            stack.enter_context(each.running(stop))
        yield judging.wake
