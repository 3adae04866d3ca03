"""Sends one request to a remote model, within its deadlines.

It uses an event loop, because only that can cancel a request at any point. A socket's own timeout restarts
with each byte that arrives.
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

import httpx2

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
for _name in ("httpx2", "httpcore2"):
    logging.getLogger(_name).setLevel(logging.WARNING)


class _DnsExecutor(ThreadPoolExecutor):
    """Runs DNS look-ups. They cannot be cancelled, so shutting down does not wait for one that hangs."""

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait=False, cancel_futures=True)


def send_request(
    endpoint: Endpoint, body: Mapping[str, Any], limits: RequestLimits, timeout_s: float
) -> ResponseParser:
    """Makes one attempt, and returns the parsed response. Raises `AttemptError`."""
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.get_loop().set_default_executor(_DnsExecutor(1))
        return runner.run(_send(endpoint, json.dumps(body).encode(), limits, timeout_s))


def new_transport() -> httpx2.AsyncBaseTransport:
    return httpx2.AsyncHTTPTransport(verify=_ssl_context())


@cache
def _ssl_context() -> ssl.SSLContext:
    """Returns a context that honours SSL_CERT_FILE, for a server with a self-signed certificate."""
    return httpx2.create_ssl_context()


async def _send(endpoint: Endpoint, body: bytes, limits: RequestLimits, timeout_s: float) -> ResponseParser:
    clock = asyncio.get_running_loop().time
    client = httpx2.AsyncClient(
        transport=new_transport(),
        timeout=httpx2.Timeout(None, connect=limits.connect_s),
        trust_env=False,  # A proxy or a .netrc could send the key and the images elsewhere.
        follow_redirects=False,
    )
    parser, total, idle = ResponseParser(), asyncio.timeout(timeout_s), asyncio.timeout(limits.first_token_s)
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity", "User-Agent": "gatepost"}
    headers |= {"Authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}
    try:
        request = client.stream("POST", endpoint.url + ROUTE, content=body, headers=headers)
        async with client, total, idle, request as response:
            await _read(response, parser, limits, lambda: idle.reschedule(clock() + limits.stall_s))
    except TimeoutError:
        if parser.finish is None:  # Otherwise only the token counts are missing.
            raise RetryableError(
                _describe_timeout(parser, limits, total.expired()), is_worth_retrying=False
            ) from None
    except httpx2.ConnectTimeout:
        raise RetryableError(f"it took no connection in {limits.connect_s:g} s") from None
    except httpx2.ConnectError as error:
        raise RetryableError(f"it cannot be reached ({error})") from None
    except httpx2.InvalidURL:
        raise AttemptError("its address cannot be used") from None
    except (httpx2.HTTPError, OSError) as error:
        if parser.finish is None:
            raise RetryableError(f"its answer was cut short ({type(error).__name__})") from None
    return parser


def _describe_timeout(parser: ResponseParser, limits: RequestLimits, is_total: bool) -> str:
    if is_total:
        return f"it had not finished after {limits.total_s:g} s"
    if parser.num_chunks:
        return f"it stalled for {limits.stall_s:g} s in the middle of its answer"
    return f"it had written nothing after {limits.first_token_s:g} s"


async def _read(
    response: httpx2.Response, parser: ResponseParser, limits: RequestLimits, on_chunk: Callable[[], None]
) -> None:
    blocks = _bounded(response, limits.reply_bytes)
    if response.status_code != 200 or "event-stream" not in response.headers.get("content-type", ""):
        content = b"".join([block async for block in blocks])
        if response.status_code != 200:
            raise error_from_response(response.status_code, response.headers, content)
        parser.add(content)
        if not (parser.num_chunks or parser.finish):
            raise AttemptError(NOT_A_COMPLETION)
        return
    async for data in _events(blocks):
        if data == b"[DONE]":
            return
        before = parser.num_chunks
        parser.add(data)
        if parser.num_chunks > before:  # A gateway's keep-alives do not count as progress.
            on_chunk()
    if parser.finish is None:
        raise RetryableError("its answer was cut short")


async def _bounded(response: httpx2.Response, max_bytes: int) -> AsyncIterator[bytes]:
    num_bytes = 0
    async for block in response.aiter_raw():
        if (num_bytes := num_bytes + len(block)) > max_bytes:
            raise AttemptError(f"its answer is longer than {max_bytes:,} bytes")
        yield block


async def _events(blocks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Yields the data of each server-sent event. An unfinished last line is dropped."""
    line, data = bytearray(), list[bytes]()
    async for block in blocks:
        *ends, rest = block.split(b"\n")
        for end in ends:
            text = bytes(line + end).strip()
            line.clear()
            if field := re.match(rb"data: ?", text):
                data.append(text[field.end() :])
            elif not text and any(data):
                yield b"\n".join(data)
                data.clear()
        line += rest
    if any(data):
        yield b"\n".join(data)
