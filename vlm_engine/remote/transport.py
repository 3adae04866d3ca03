"""Makes one attempt at a request, within its deadlines.

It uses an event loop because only that can end a request wherever it is: a socket's own timeout starts again
with each byte that trickles in.
"""

import asyncio
import json
import logging
import re
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import httpx

from vlm_engine.remote.endpoint import (
    ROUTE,
    AttemptError,
    Endpoint,
    RequestLimits,
    RetryableError,
    error_from_response,
)
from vlm_engine.remote.protocol import NOT_A_COMPLETION, ResponseParser

# These would log a server's status line and headers, in which it may repeat the key.
for _name in ("httpx", "httpcore"):
    logging.getLogger(_name).setLevel(logging.WARNING)


class _LookUps(ThreadPoolExecutor):
    """Looking up a name cannot be cancelled, so one that hangs is left behind."""

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait=False, cancel_futures=True)


def send_request(
    endpoint: Endpoint, body: Mapping[str, Any], limits: RequestLimits, left_s: float
) -> ResponseParser:
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.get_loop().set_default_executor(_LookUps(1))
        return runner.run(_timed(endpoint, json.dumps(body).encode(), limits, left_s))


def new_transport() -> httpx.AsyncBaseTransport:
    return httpx.AsyncHTTPTransport(verify=_trust())


@cache
def _trust() -> ssl.SSLContext:
    """It honours SSL_CERT_FILE, for a server with a certificate of the owner's making."""
    return httpx.create_ssl_context()


async def _timed(endpoint: Endpoint, body: bytes, limits: RequestLimits, left_s: float) -> ResponseParser:
    clock = asyncio.get_running_loop().time
    client = httpx.AsyncClient(
        transport=new_transport(),
        timeout=httpx.Timeout(None, connect=limits.connect_s),
        trust_env=False,  # A proxy or a .netrc would take the key and the pictures elsewhere.
        follow_redirects=False,
    )
    reply, whole, silence = ResponseParser(), asyncio.timeout(left_s), asyncio.timeout(limits.first_token_s)
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity", "User-Agent": "gatepost"}
    headers |= {"Authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}
    try:
        asking = client.stream("POST", endpoint.url + ROUTE, content=body, headers=headers)
        async with client, whole, silence, asking as response:
            await _read(response, reply, limits, lambda: silence.reschedule(clock() + limits.stall_s))
    except TimeoutError:
        if reply.finish is None:  # Or else only the count of its tokens is missing.
            raise RetryableError(_lateness(reply, limits, whole.expired()), is_worth_retrying=False) from None
    except httpx.ConnectTimeout:
        raise RetryableError(f"it took no connection in {limits.connect_s:g} s") from None
    except httpx.ConnectError as error:
        raise RetryableError(f"it cannot be reached ({error})") from None
    except httpx.InvalidURL:
        raise AttemptError("its address cannot be used") from None
    except (httpx.HTTPError, OSError) as error:
        if reply.finish is None:
            raise RetryableError(f"its answer was cut short ({type(error).__name__})") from None
    return reply


def _lateness(reply: ResponseParser, limits: RequestLimits, is_whole: bool) -> str:
    if is_whole:
        return f"it had not finished after {limits.total_s:g} s"
    if reply.num_chunks:
        return f"it stalled for {limits.stall_s:g} s in the middle of its answer"
    return f"it had written nothing after {limits.first_token_s:g} s"


async def _read(
    response: httpx.Response, reply: ResponseParser, limits: RequestLimits, on_piece: Callable[[], None]
) -> None:
    blocks = _bounded(response, limits.reply_bytes)
    if response.status_code != 200 or "event-stream" not in response.headers.get("content-type", ""):
        whole = b"".join([block async for block in blocks])
        if response.status_code != 200:
            raise error_from_response(response.status_code, response.headers, whole)
        reply.add(whole)
        if not (reply.num_chunks or reply.finish):
            raise AttemptError(NOT_A_COMPLETION)
        return
    async for data in _events(blocks):
        if data == b"[DONE]":
            return
        before = reply.num_chunks
        reply.add(data)
        if reply.num_chunks > before:  # A gateway's keep-alives say nothing of the model behind it.
            on_piece()
    if reply.finish is None:
        raise RetryableError("its answer was cut short")


async def _bounded(response: httpx.Response, most_bytes: int) -> AsyncIterator[bytes]:
    num_bytes = 0
    async for block in response.aiter_raw():
        if (num_bytes := num_bytes + len(block)) > most_bytes:
            raise AttemptError(f"its answer is longer than {most_bytes:,} bytes")
        yield block


async def _events(blocks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """The data of each server-sent event. One that is cut off before its line ends is dropped."""
    line, data = bytearray(), list[bytes]()
    async for block in blocks:
        *ends, rest = block.split(b"\n")
        for end in ends:
            whole = bytes(line + end).strip()
            line.clear()
            if field := re.match(rb"data: ?", whole):
                data.append(whole[field.end() :])
            elif not whole and any(data):
                yield b"\n".join(data)
                data.clear()
        line += rest
    if any(data):
        yield b"\n".join(data)
