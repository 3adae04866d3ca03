"""A worker: the models, and a Celery consumer that takes one task at a time."""

import logging
import signal
import threading
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import psutil
from celery import Celery, bootsteps, signals
from celery.apps.worker import Worker
from celery.worker import state
from celery.worker.control import inspect_command

from gatepost import models
from gatepost.cluster.broker import MAX_TASK_S, STATUS_COMMAND, make_app
from gatepost.cluster.work import KINDS, Work
from gatepost.engine import RELEASE_MEMORY_INTERVAL_S, LocalEngine
from gatepost.errors import FAILED, CommandError
from gatepost.settings import WorkerSettings
from vlm_engine import EngineBusy, ModelError, WeightsLost

WAKE_EVERY_S = 0.02
MOST_RETRIES = 2

log = logging.getLogger(__name__)
_leaving = threading.Event()


def run_worker(settings: WorkerSettings, url: str, name: str, on_ready: Callable[[], None]) -> None:
    """Returns after SIGTERM or Ctrl-C, once the task in hand is done."""
    own, app = models.ModelRegistry(settings), make_app(url)
    model = own.load_all()  # Before it joins, or its first task would wait for the downloads.
    for kind in KINDS:
        _register(app, kind, own)
    inspect_command(name=STATUS_COMMAND)(lambda _: _status(own.vlm.model_in_use() or model))
    app.steps["consumer"].add(_Wakeful)
    app.conf.update(
        worker_prefetch_multiplier=1,
        worker_enable_prefetch_count_reduction=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        worker_hijack_root_logger=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
    )
    app.set_current()
    app.set_default()
    threading.Thread(target=_keep_tending, args=(LocalEngine(own, is_alone=False),), daemon=True).start()
    signals.setup_logging.connect(lambda **_: None, weak=False)  # Gatepost's own log stands.
    signals.worker_ready.connect(lambda **_: on_ready(), weak=False)
    # Threads, since a forked copy of a process that has started MLX or the kernels' pool would hang.
    apart = {"without_gossip": True, "without_mingle": True, "without_heartbeat": True}
    worker = _Worker(
        app=app, hostname=name, pool="threads", concurrency=1, quiet=True, redirect_stdouts=False, **apart
    )
    worker.start()
    if worker.exitcode:
        raise CommandError("the worker cannot go on, for the reason above", FAILED)


def _register(app: Celery, kind: type[Work[Any]], own: models.ModelRegistry) -> None:
    def do(request: str, priority: int) -> dict[str, str]:
        try:
            return {"outcome": kind.model_validate_json(request).do(own, priority).model_dump_json()}
        except (WeightsLost, EngineBusy):
            raise
        except Exception as error:  # The server books it against the job, which is where retries are kept.
            log.warning("%s failed: %s", kind.name, error, exc_info=not isinstance(error, ModelError))
            return {"error": str(error) or type(error).__name__}

    retrying = {
        "autoretry_for": (WeightsLost, EngineBusy),
        "max_retries": MOST_RETRIES,
        "default_retry_delay": 0,
    }
    app.task(name=kind.name, lazy=False, shared=False, **retrying)(do)


def _in_hand() -> set[Any]:
    """Celery forgets the reserved ones when it reconnects, though one may still be running."""
    return {*state.reserved_requests, *state.active_requests}


def _status(model: str) -> dict[str, object]:
    in_hand = _in_hand()
    # Nobody waits for it any more, and a job that counted on this worker would only use up its attempts.
    if any(each.time_start and time.time() - each.time_start > MAX_TASK_S for each in in_hand):
        return {"error": f"one task has taken over {MAX_TASK_S} s"}
    return {
        "started_s": psutil.Process().create_time(),
        "model": model,
        "version": version("gatepost"),
        "tasks": [request.id for request in in_hand],
        "taken": sum(state.total_count.values()),
        "used_bytes": psutil.Process().memory_info().rss,
    }


def _keep_tending(engine: LocalEngine) -> None:
    while not threading.Event().wait(RELEASE_MEMORY_INTERVAL_S):
        engine.release_memory()


class _Worker(Worker):  # type: ignore[misc]
    """Celery's own shutdown stops answering the roll, so a long task in hand would be taken for lost."""

    def install_platform_tweaks(self, worker: object) -> None:
        for each in (signal.SIGTERM, signal.SIGINT):
            signal.signal(each, _begin_leaving)


def _begin_leaving(*_: object) -> None:
    for each in (signal.SIGTERM, signal.SIGINT):
        signal.signal(each, signal.SIG_DFL)
    _leaving.set()
    threading.Thread(target=_stop_when_idle, daemon=True).start()


def _stop_when_idle() -> None:
    if state.active_requests:
        log.warning("Stopping after the task in hand. Ctrl-C or SIGTERM again stops at once")
    while state.reserved_requests or state.active_requests:
        time.sleep(WAKE_EVERY_S)
    time.sleep(5 * WAKE_EVERY_S)  # For its acknowledgement, without which it would be handed out again.
    state.should_stop = 0


class _Wakeful(bootsteps.StartStopStep):  # type: ignore[misc]
    """A thread's late acknowledgement waits for the event loop, which would sleep for a second each time."""

    def start(self, consumer: Any) -> None:
        def wake() -> None:
            if _leaving.is_set() and consumer.task_consumer:
                consumer.task_consumer.cancel()

        self._timer = consumer.timer.call_repeatedly(WAKE_EVERY_S, wake)

    def stop(self, consumer: Any) -> None:
        if timer := getattr(self, "_timer", None):
            timer.cancel()
