"""A real Redis on loopback, which wants a password and keeps nothing across a restart."""

import subprocess

import redis

from tests.support.rtsp_server import free_port
from tests.support.waiting import wait_until

PASSWORD = "hunter2-xyzzy"


class RedisServer:
    def __init__(self, certificate=None):
        self.port, self._certificate, self._server = free_port(), certificate, None
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)
        self.tls_port = free_port()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", PASSWORD, "--save", ""]
        if self._certificate:
            options += ["--tls-port", str(self.tls_port), "--tls-auth-clients", "no"]
            options += ["--tls-cert-file", self._certificate, "--tls-key-file", self._certificate]
        self._server = subprocess.Popen(["redis-server", *options], stdout=subprocess.DEVNULL)
        wait_until(self._answers)

    def stop(self):
        self._server.kill()
        self._server.wait()

    def _answers(self):
        assert self._server.poll() is None, "redis-server did not start"
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False
