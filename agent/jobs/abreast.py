"""Works on several things at once, and gives their outcomes in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

Item = TypeVar("Item")
T = TypeVar("T")


def in_order(
    work: Callable[[Item], T], items: Iterable[Item], width: Callable[[], int]
) -> Generator[T, None, None]:
    """One at a time it uses the caller's thread, so that Ctrl-C stops it. Nothing waits for the others."""
    begun: deque[Future[T]] = deque()
    for item in items:
        if not begun and width() == 1:
            yield work(item)
            continue
        begun.append(outcome := Future[T]())
        Thread(target=_fill, args=(outcome, work, item), daemon=True).start()
        # Twice as many are begun, so that one long piece of work leaves nobody idle.
        while len(begun) >= 2 * width():
            yield begun.popleft().result()
    yield from (each.result() for each in begun)


def _fill(outcome: Future[T], work: Callable[[Item], T], item: Item) -> None:
    try:
        outcome.set_result(work(item))
    except BaseException as error:  # noqa: BLE001 - The caller raises it.
        outcome.set_exception(error)
