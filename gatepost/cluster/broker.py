"""The Celery application that the server and its workers share."""

import json
from typing import Any
from urllib.parse import urlsplit

import redis
from celery import Celery
from celery.backends.redis import RedisBackend
from kombu import Queue
from kombu.exceptions import KombuError

from agent.inference.requests import Priority

QUEUES = {
    "gatepost.1.alerts": Priority.ALERT,
    "gatepost.2.questions": Priority.INTERACTIVE,
    "gatepost.3.backlog": Priority.DESCRIPTION,
    "gatepost.4.scheduled": Priority.SCHEDULED,
}
"""Each queue and the least urgent priority that it takes. A worker empties them in order of name."""
STATUS_COMMAND = "gatepost_status"
TASK_VERSION = 2
"""Raise it when a task's name, request or result changes. Each worker reports its own."""
MAX_TASK_S = 900
BROKER_ERRORS = (redis.RedisError, KombuError, OSError)


class _PolledResults(RedisBackend):  # type: ignore[misc]
    """A result backend that is only polled.

    Celery's own subscribes to results, which is not thread-safe and does not survive a broker restart.
    """

    def on_task_call(self, producer: object, task_id: str) -> None:
        return

    def remove_pending_result(self, result: object) -> object:
        return result


def make_app(url: str) -> Celery:
    app = Celery(
        "gatepost", broker=url, backend=f"{__name__}:_PolledResults+{url}", set_as_current=False, fixups=[]
    )
    is_secure = urlsplit(url).scheme == "rediss"
    # By default Celery accepts any certificate.
    tls = {"ssl_cert_reqs": "required", "ssl_check_hostname": True} if is_secure else None
    timeouts = {"socket_timeout": 10, "socket_connect_timeout": 2}
    app.conf.update(
        # These override CELERY_BROKER_URL, which another program may have set.
        broker_read_url=url,
        broker_write_url=url,
        accept_content=["json"],
        result_accept_content=["json"],
        task_serializer="json",
        result_serializer="json",
        task_queues=[Queue(name, routing_key=name) for name in QUEUES],
        task_default_queue="gatepost.3.backlog",
        task_routes=[_route],
        task_acks_late=True,
        task_publish_retry=False,
        result_expires=MAX_TASK_S,
        result_backend_transport_options={"retry_policy": {"max_retries": 0}},
        result_backend_thread_safe=True,
        control_exchange="gatepost",
        broker_use_ssl=tls,
        redis_backend_use_ssl=tls,
        redis_socket_timeout=timeouts["socket_timeout"],
        redis_socket_connect_timeout=timeouts["socket_connect_timeout"],
        broker_transport_options=timeouts
        | {"queue_order_strategy": "sorted", "visibility_timeout": MAX_TASK_S, "max_retries": 0},
    )
    return app


def task_name(request_type: type) -> str:
    return f"gatepost.{request_type.__name__}"


def queue_for(priority: int) -> str:
    return next((name for name, limit in QUEUES.items() if priority <= limit), "gatepost.4.scheduled")


def queued_messages(app: Celery, queue: str) -> dict[str, bytes]:
    """Returns the messages in a queue, by task id. It asks Redis, because Celery can only count them."""
    return {json.loads(each)["headers"]["id"]: each for each in app.backend.client.lrange(queue, 0, -1)}


def withdraw(app: Celery, queue: str, task_id: str) -> bool:
    """Removes a task from its queue, and returns whether it was there.

    Revoking it would leave it in the broker, with its images, until a worker took it.
    """
    message = queued_messages(app, queue).get(task_id)
    return bool(message and app.backend.client.lrem(queue, 1, message))


def _route(name: str, args: object, kwargs: dict[str, Any], options: object, **_: object) -> dict[str, str]:
    return {"queue": queue_for(kwargs["priority"])}
