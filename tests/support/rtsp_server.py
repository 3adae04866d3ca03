"""A real RTSP server on loopback, which plays files as cameras would.

with RtspServer(folder, password="secret") as server:
    url = server.publish("porch", video)  # The URL holds no login; the user is `server.user`.
    server.freeze(), server.thaw(), server.restart()
"""

import base64
import hashlib
import json
import signal
import socket
import subprocess
import time
from pathlib import Path

TIMEOUT_S = 30


def free_port(kind=socket.SOCK_STREAM):
    with socket.socket(type=kind) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class RtspServer:
    """Needs `mediamtx` and `ffmpeg` on PATH. `logins` are further users, with their passwords."""

    def __init__(self, folder, *, password=None, user="admin", logins=None, udp=False, certificate=None):
        self.user, self.password = (user if password else None), password
        self.port = free_port()
        self._logins = ({user: password} if password else {}) | (logins or {})
        self._udp, self._certificate = udp, certificate
        self._tls_port = free_port()
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._log = self._folder / f"mediamtx-{self.port}.log"
        self._server = None
        self._videos, self._publishers = {}, {}

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    def url(self, path):
        return f"rtsp://127.0.0.1:{self.port}/{path}"

    def tls_url(self, path):
        """Needs `certificate`: a PEM file that holds the key too."""
        return f"rtsps://127.0.0.1:{self._tls_port}/{path}"

    def publish(self, path, video):
        """Loops the file in real time, by stream copy, in place of whatever the path played before."""
        return self.publish_all([path], video)[0]

    def publish_all(self, paths, video):
        """Like `publish` for each path, but they start together."""
        for path in paths:
            self.unpublish(path)
        self._videos |= dict.fromkeys(paths, video)
        self._play(paths)
        return [self.url(path) for path in paths]

    def unpublish(self, path):
        self._videos.pop(path, None)
        _end(self._publishers.pop(path, None))

    def freeze(self):
        """Every socket stays open, and nothing more is sent."""
        for process in (*self._publishers.values(), self._server):
            process.send_signal(signal.SIGSTOP)

    def thaw(self):
        for process in (self._server, *self._publishers.values()):
            process.send_signal(signal.SIGCONT)

    def start(self):
        """On the same port as before, playing the same files."""
        config = self._log.with_suffix(".yml")
        config.write_text(json.dumps(self._config()))
        with self._log.open("w") as log:
            self._server = subprocess.Popen(
                ["mediamtx", config], cwd=self._folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._await("[RTSP] listener opened", 1, self._server)
        self._play(list(self._videos))

    def stop(self):
        for process in (self._server, *self._publishers.values()):
            _end(process)
        self._server, self._publishers = None, {}

    def restart(self):
        self.stop()
        self.start()

    def _play(self, paths):
        lines = {path: f"is publishing to path '{path}'" for path in paths}
        before = self._log.read_text()
        for path in paths:
            source = ["-re", "-stream_loop", "-1", "-i", self._videos[path]]
            target = ["-c", "copy", "-f", "rtsp", "-rtsp_transport", "tcp", self.url(path)]
            with self._log.with_suffix(".ffmpeg.log").open("a") as log:
                self._publishers[path] = subprocess.Popen(
                    ["ffmpeg", "-nostdin", "-v", "error", *source, *target], stdout=log, stderr=log
                )
        for path, line in lines.items():
            self._await(line, before.count(line) + 1, self._publishers[path])

    def _await(self, line, count, process):
        deadline = time.monotonic() + TIMEOUT_S
        while self._log.read_text().count(line) < count:
            if process.poll() is not None or time.monotonic() > deadline:
                logs = "".join(log.read_text() for log in self._folder.glob(f"{self._log.stem}*.log"))
                raise RuntimeError(f"MediaMTX never said {line!r}:\n{logs}")
            time.sleep(0.02)

    def _config(self):
        readers = [{"user": user, "pass": _hashed(password)} for user, password in self._logins.items()]
        users = [reader | {"permissions": [{"action": "read"}]} for reader in readers or [{"user": "any"}]]
        config = dict.fromkeys(("api", "metrics", "pprof", "playback", "rtmp", "hls", "webrtc", "srt"), False)
        config |= {
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": ["tcp", "udp"] if self._udp else ["tcp"],
            # Long enough that a freeze does not cost the publishers their connections.
            "readTimeout": "10m",
            "writeTimeout": "10m",
            "authInternalUsers": [*users, {"user": "any", "permissions": [{"action": "publish"}]}],
            "paths": {"all_others": {}},
        }
        if self._udp:
            rtp = free_port(socket.SOCK_DGRAM) & ~1
            config |= {"rtpAddress": f"127.0.0.1:{rtp}", "rtcpAddress": f"127.0.0.1:{rtp + 1}"}
        if self._certificate:
            config |= dict.fromkeys(("rtspServerKey", "rtspServerCert"), str(self._certificate))
            config |= {"rtspEncryption": "optional", "rtspsAddress": f"127.0.0.1:{self._tls_port}"}
        return config


def _hashed(password):
    """MediaMTX takes only some characters in a password that is written out."""
    return "sha256:" + base64.b64encode(hashlib.sha256(password.encode()).digest()).decode()


def _end(process):
    if process is not None:
        process.kill()
        process.wait()
