"""Follows the memory of whatever runs a model, in the same way for every engine."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

SAMPLE_S = 0.2

log = logging.getLogger(__name__)


@dataclass
class Peak:
    resident_bytes: int = 0


@contextmanager
def following(process: psutil.Process | None) -> Iterator[Peak]:
    """With its children, since Ollama runs each model in one."""
    peak, done = Peak(), threading.Event()

    def sample() -> None:
        try:
            family = [process, *process.children(recursive=True)] if process else []
            peak.resident_bytes = max(peak.resident_bytes, sum(each.memory_info().rss for each in family))
        except psutil.Error as error:
            log.debug("A sample of the memory was missed: %s", error)

    def keep_sampling() -> None:
        while not done.wait(SAMPLE_S):
            sample()

    (thread := threading.Thread(target=keep_sampling, name="memory", daemon=True)).start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()
        sample()


def listener_on(port: int) -> psutil.Process | None:
    """None if it is another user's. They are asked one by one, since a Mac lets only root list them all."""
    for process in psutil.process_iter():
        try:
            sockets = process.net_connections("tcp")
        except psutil.Error as error:
            log.debug("Passing over a process: %s", error)
            continue
        if any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in sockets):
            return process
    return None
