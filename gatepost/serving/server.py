"""The server's own work: the store's background tasks, the control socket and the dashboard."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from agent.alerts.faults import FaultAlerts
from gatepost.control import address
from gatepost.control.server import create_control_app
from gatepost.local import LocalService
from gatepost.serving.children import Children
from gatepost.serving.door import Door, Opening
from gatepost.serving.health import process_problems, worker_problems
from gatepost.serving.hosting import ServingHost
from gatepost.serving.http import running
from gatepost.serving.signals import signals
from gatepost.serving.stalls import LOOK_EVERY_S
from vlm_engine.upkeep.pressure import return_free_heap
from web.app import create_app
from web.context import Dashboard

MAX_COMMANDS = 32


def run_server(
    service: LocalService,
    children: Children,
    door: Door,
    on_ready: Callable[[Opening], None],
    faults: FaultAlerts,
) -> None:
    agent, settings = service.agent, service.settings
    stopping = threading.Event()
    roll = service.cluster.roll if service.cluster else None
    host = ServingHost(
        agent, children, settings.retention, (lambda: roll.latest().as_cluster()) if roll else None
    )
    dashboard = Dashboard(
        agent,
        host,
        settings.timezone,
        door.url,
        door.names,
        stopping=stopping,
        ca_pem=door.ca_pem,
        chats=children.guests,
        picture_hosts=settings.picture_hosts,
    )
    with ExitStack() as stack:
        intake = stack.enter_context(agent.live(settings.retention, link=door.url, faults=faults))
        agent.health.set_check("processes", lambda: process_problems(children.statuses()), is_slow=False)
        agent.health.set_check("models", children.engine.problems, is_slow=False)
        if roll:
            agent.health.set_check(
                "workers", lambda: worker_problems(roll.latest().as_cluster()), is_slow=True
            )
        stack.callback(children.stop)  # Before the intake closes, so that their last reports are stored.
        children.start_watching(intake.take)
        stack.enter_context(agent.working_in_background(stopping))
        threads = stack.enter_context(ThreadPoolExecutor(MAX_COMMANDS, "command"))
        import_thread = stack.enter_context(ThreadPoolExecutor(1, "import"))
        control_socket = stack.enter_context(address.listen(settings.data))
        control = create_control_app(service, threads, import_thread, stopping)
        stack.enter_context(running(control, control_socket))
        stack.enter_context(running(create_app(dashboard), door.listener, door.certificate))
        stack.callback(children.ask_to_stop)  # Whoever waits for a model is let go at once.
        stack.callback(stopping.set)
        with signals() as wait_for_signal:
            # After the #, so that the code is in no request and no proxy's log.
            setup_url = None if agent.users.all() else f"{door.url}/setup#{dashboard.setup_code.text}"
            on_ready(door.opening(setup_url=setup_url))
            while not wait_for_signal(LOOK_EVERY_S):
                children.restart_stalled()
                return_free_heap()  # An import or a look would otherwise leave 100 MB behind for good.
