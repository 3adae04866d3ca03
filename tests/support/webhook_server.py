"""A webhook on loopback."""

import base64
import json
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "s3cret-path"


@dataclass(frozen=True)
class Received:
    at_s: float
    title: str
    body: str
    pictures: list[bytes]


class WebhookServer:
    """While it `is_down` it answers 503. It answers pictures with `picture_status`, after `picture_s`."""

    def __init__(self):
        self.messages, self.is_down, self.refusals = [], False, 0
        self.picture_status, self.picture_s = 200, 0
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                sent = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status = 503 if receiver.is_down else receiver.picture_status if sent["attachments"] else 200
                time.sleep(receiver.picture_s if sent["attachments"] else 0)
                if status != 200:
                    receiver.refusals += 1
                else:
                    pictures = [base64.b64decode(each["base64"]) for each in sent["attachments"]]
                    receiver.messages.append(Received(time.time(), sent["title"], sent["message"], pictures))
                self.send_response(status)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"json://127.0.0.1:{self._server.server_port}/{SECRET}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @property
    def titles(self):
        return [each.title for each in self.messages]
