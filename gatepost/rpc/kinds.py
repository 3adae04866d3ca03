"""Every kind of request that `serve` takes, by name."""

from typing import Any

from gatepost.rpc import messages
from gatepost.rpc.messages import RpcRequest

KINDS: dict[str, type[RpcRequest[Any]]] = {
    name: kind
    for module in (messages, messages, messages, messages, messages, messages, messages, messages)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, RpcRequest) and kind.do is not RpcRequest.do
}
