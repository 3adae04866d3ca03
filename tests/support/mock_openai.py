"""An OpenAI-compatible server on loopback, whose answers a test scripts."""

import json
import math
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2

KEY = "sk-test-5ecret-0123456789"
ELSEWHERE = "https://models.invalid/v1"
STALL, CUT, DRIP = "stall", "cut", "drip"
DONE = b"data: [DONE]\n\n"


@dataclass
class Answer:
    """Each part is bytes to send, or else stalls, cuts the connection, or sends keep-alives without end."""

    parts: list
    status: int = 200
    headers: dict = field(default_factory=lambda: {"Content-Type": "text/event-stream"})


def event(document):
    return f"data: {json.dumps(document)}\n\n".encode()


def piece(finish=None, logprobs=None, **delta):
    return event({"choices": [{"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish}]})


def ending(finish="stop", **usage):
    return [piece(finish), event({"choices": [], "usage": usage or None}), DONE]


def says(*texts, finish="stop", **usage):
    return Answer([*(piece(content=text) for text in texts), *ending(finish, **usage)])


def scored(beliefs):
    """A piece with the likeliest of these tokens."""
    rivals = [{"token": token, "logprob": math.log(belief)} for token, belief in beliefs.items()]
    best = max(rivals, key=lambda each: each["logprob"])
    return piece(content=best["token"], logprobs={"content": [best | {"top_logprobs": rivals}]})


def believes(**beliefs):
    return Answer([scored(beliefs), *ending()])


def whole(document, status=200, headers=None):
    body = document if isinstance(document, bytes) else json.dumps(document).encode()
    return Answer([body], status, {"Content-Type": "application/json", **(headers or {})})


def fails(status, message="no", headers=None, **fields):
    return whole({"error": {"message": message, **fields}}, status, headers)


class MockServer(ThreadingHTTPServer):
    """`script` holds answers, or functions from a request to one. The last is given from then on."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script, self.bodies, self.keys = [says("Hello.")], [], []
        self.closing = threading.Event()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        server, self.close_connection = self.server, True
        server.bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        server.keys.append(self.headers["Authorization"])
        answer = server.script.pop(0) if len(server.script) > 1 else server.script[0]
        try:
            self._give(answer(body) if callable(answer) else answer)
        except ConnectionError:
            return  # The client has given up, as it should.

    def _give(self, answer):
        self.send_response(answer.status)
        for name, value in (answer.headers | {"Transfer-Encoding": "chunked"}).items():
            self.send_header(name, value)
        self.end_headers()
        for part in answer.parts:
            while part == DRIP and not self.server.closing.wait(0.02):
                self._write(b": still here\n\n" + piece())
            if part == STALL:
                self.server.closing.wait()
            if isinstance(part, str):
                return
            self._write(part)
        self._write(b"")

    def _write(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


@contextmanager
def mock_server():
    with MockServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


def cut_off_network(monkeypatch):
    """Returns the requests that would have been sent. Each fails as if nothing were listening."""
    requests = []

    def refuse(request):
        requests.append(request)
        raise httpx2.ConnectError("the test has no network")

    monkeypatch.setattr("vlm_engine.remote.transport.new_transport", lambda: httpx2.MockTransport(refuse))
    return requests
