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
from pydantic import TypeAdapter

import gatepost.cluster.detection  # noqa: F401 - It registers its handlers.
from agent.inference.handlers import request_types
from agent.inference.requests import InferenceClient, InferenceRequest
from gatepost import models
from gatepost.cluster.broker import MAX_TASK_S, STATUS_COMMAND, TASK_VERSION, make_app, task_name
from gatepost.engine import RELEASE_MEMORY_INTERVAL_S, LocalEngine
from gatepost.errors import FAILED, CommandError
from gatepost.settings import WorkerSettings
from vlm_engine import EngineBusy, ModelError, WeightsLost

WAKE_INTERVAL_S = 0.02
MAX_RETRIES = 2
RETRYABLE_ERRORS = (WeightsLost, EngineBusy)

log = logging.getLogger(__name__)
_stopping = threading.Event()


def run_worker(settings: WorkerSettings, url: str, name: str, on_ready: Callable[[], None]) -> None:
    """Runs a worker until SIGTERM or Ctrl-C. It finishes its current task first."""
    registry, app = models.ModelRegistry(settings), make_app(url)
    model = registry.load_all()  # Before it joins, or its first task would wait for the downloads.
    for request_type in request_types():
        _register_task(app, request_type, registry.inference)
    inspect_command(name=STATUS_COMMAND)(lambda _: _status(registry.vlm.model_in_use() or model))
    app.steps["consumer"].add(_WakeEventLoop)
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
    engine = LocalEngine(registry, is_alone=False)
    threading.Thread(target=_keep_releasing_memory, args=(engine,), daemon=True).start()
    signals.setup_logging.connect(lambda **_: None, weak=False)  # Stops Celery from reconfiguring the log.
    signals.worker_ready.connect(lambda **_: on_ready(), weak=False)
    worker = _Worker(
        app=app,
        hostname=name,
        pool="threads",  # A fork of a process that has started MLX or the kernels' threads would hang.
        concurrency=1,
        quiet=True,
        redirect_stdouts=False,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    worker.start()
    if worker.exitcode:
        raise CommandError("the worker has stopped because of the error above", FAILED)


def _register_task(
    app: Celery, request_type: type[InferenceRequest[Any]], inference: InferenceClient
) -> None:
    name = task_name(request_type)
    requests, results = TypeAdapter(request_type), TypeAdapter(request_type.result_type())

    def run(request: str, priority: int) -> dict[str, str]:
        """`priority` is for Celery's router, which needs it again when the task is retried."""
        try:
            return {"result": results.dump_json(inference.submit(requests.validate_json(request))).decode()}
        except RETRYABLE_ERRORS:
            raise
        except Exception as error:  # The server records it against the job, and retries the job.
            log.warning("%s failed: %s", name, error, exc_info=not isinstance(error, ModelError))
            return {"error": str(error) or type(error).__name__}

    app.task(
        name=name,
        lazy=False,
        shared=False,
        autoretry_for=RETRYABLE_ERRORS,
        max_retries=MAX_RETRIES,
        default_retry_delay=0,
    )(run)


def _current_tasks() -> set[Any]:
    """Returns the reserved and the active tasks. Celery forgets the reserved ones when it reconnects."""
    return {*state.reserved_requests, *state.active_requests}


def _status(model: str) -> dict[str, object]:
    """Answers the server's poll. A hung worker gives an error, so that no job is started for it."""
    tasks = _current_tasks()
    if any(task.time_start and time.time() - task.time_start > MAX_TASK_S for task in tasks):
        return {"error": f"one task has taken over {MAX_TASK_S} s"}
    return {
        "task_version": TASK_VERSION,
        # A server from before `task_version` sends no tasks to a worker that has no "started_s".
        "created_s": psutil.Process().create_time(),
        "model": model,
        "version": version("gatepost"),
        "tasks": [task.id for task in tasks],
        "taken": sum(state.total_count.values()),
        "used_bytes": psutil.Process().memory_info().rss,
    }


def _keep_releasing_memory(engine: LocalEngine) -> None:
    while True:
        time.sleep(RELEASE_MEMORY_INTERVAL_S)
        engine.release_memory()


class _Worker(Worker):  # type: ignore[misc]
    """Keeps answering polls while it shuts down. Celery's own does not, so its last task would seem lost."""

    def install_platform_tweaks(self, worker: object) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, _begin_stopping)


def _begin_stopping(*_: object) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    _stopping.set()
    threading.Thread(target=_stop_when_idle, daemon=True).start()


def _stop_when_idle() -> None:
    if state.active_requests:
        log.warning("Stopping after the current task. Press Ctrl-C or send SIGTERM again to stop now")
    while _current_tasks():
        time.sleep(WAKE_INTERVAL_S)
    time.sleep(5 * WAKE_INTERVAL_S)  # Lets the acknowledgement go out, or the task would be run again.
    state.should_stop = 0


class _WakeEventLoop(bootsteps.StartStopStep):  # type: ignore[misc]
    """Wakes Celery's event loop often, and stops taking tasks during a shutdown.

    A finished task is acknowledged by that loop, which would otherwise sleep for a second each time.
    """

    _timer: Any = None

    def start(self, consumer: Any) -> None:
        def wake() -> None:
            if _stopping.is_set() and consumer.task_consumer:
                consumer.task_consumer.cancel()

        self._timer = consumer.timer.call_repeatedly(WAKE_INTERVAL_S, wake)

    def stop(self, consumer: Any) -> None:
        if self._timer:
            self._timer.cancel()
