"""Every kind of request that `serve` takes, by name."""

from typing import Any

from gatepost.requests import access, alerts, cameras, footage, health, models, processes, storage
from gatepost.requests.base import Request

KINDS: dict[str, type[Request[Any]]] = {
    name: kind
    for module in (access, alerts, cameras, footage, health, models, processes, storage)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, Request) and kind.do is not Request.do
}
