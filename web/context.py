"""What a handler works with: the dashboard's parts, the request, and whoever made it."""

import threading
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from typing import Annotated

from fastapi import Depends, Request

from agent.access.results import Caller
from agent.clock import Clock, system_clock
from agent.errors import AgentError
from agent.service import Agent
from web.guards.logins import SetupCode, Throttle
from web.host import Host
from web.v1.chats import Chats


@dataclass(frozen=True)
class Dashboard:
    agent: Agent
    host: Host | None
    """None where only the model is served."""
    zone: tzinfo
    url: str
    """Where it listens, as another machine would reach it if any can."""
    names: tuple[str, ...] = ()
    """The host names that it answers to, beside this machine's own."""
    clock: Clock = system_clock
    stopping: threading.Event = field(default_factory=threading.Event)
    setup_code: SetupCode = field(default_factory=SetupCode)
    throttle: Throttle = field(default_factory=Throttle)
    chats: Chats | None = None
    picture_hosts: tuple[str, ...] = ()
    """Those that a chat's pictures may be fetched from, each as HOST:PORT."""
    ca_pem: bytes | None = None
    """The certificate of the authority that `--tls` made, for devices to install."""


@dataclass(frozen=True)
class RequestContext:
    dashboard: Dashboard
    request: Request
    secret: str | None = None
    known_caller: Caller | None = None

    @property
    def caller(self) -> Caller:
        assert self.known_caller, "a public route has no caller"
        return self.known_caller

    @property
    def agent(self) -> Agent:
        return self.dashboard.agent

    @property
    def host(self) -> Host:
        assert self.dashboard.host, "the dashboard's routes are served only with a host"
        return self.dashboard.host

    @property
    def chats(self) -> Chats:
        if self.dashboard.chats is None:
            raise AgentError("no model is shared here")
        return self.dashboard.chats

    def now(self) -> datetime:
        return self.dashboard.clock().astimezone(self.dashboard.zone)


async def _admitted(request: Request) -> RequestContext:
    context: RequestContext = request.state.context
    return context


Context = Annotated[RequestContext, Depends(_admitted)]
