"""Stand-ins for cameras on loopback, and the media that they send."""

import base64
import hashlib
import io
import re
import select
import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, urlsplit

from PIL import Image

PASSWORD = "s3c@r#e/t%41+?: x"
CHALLENGES = {"basic": 'Basic realm="cam"', "digest": 'Digest realm="cam", nonce="n0", qop="auth"'}


def leaks(text, password=PASSWORD):
    return any(form in text for form in (password, quote(password, safe=""), password[:3] + "%40"))


def jpeg(shade=128, size=(64, 48), **options):
    picture = io.BytesIO()
    Image.new("RGB", size, (shade,) * 3).save(picture, "JPEG", **options)
    return picture.getvalue()


def write_video(path, codec="libx264", size="320x180", *, sound=False, gop=5):
    """Ten frames a second. Each keyframe describes the video afresh, as a camera's does."""
    inputs = ["-f", "lavfi", "-i", f"testsrc=s={size}:r=10:d=4"]
    inputs += ["-f", "lavfi", "-i", "sine=r=8000:d=4", "-c:a", "pcm_mulaw"] if sound else []
    encoding = ["-c:v", codec, "-preset", "ultrafast", "-pix_fmt", "yuv420p", "-bf", "0", "-g", str(gop)]
    encoding += ["-bsf:v", "dump_extra"]
    subprocess.run(["ffmpeg", "-v", "error", *inputs, *encoding, path], check=True, capture_output=True)
    return path


@contextmanager
def serving(server):
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    server.daemon_threads, server.closing = True, threading.Event()
    thread.start()
    with server:
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            thread.join()


def is_logged_in(header, method, scheme):
    def md5(*parts):
        return hashlib.md5(":".join(parts).encode()).hexdigest()

    if scheme == "basic":
        return header == "Basic " + base64.b64encode(f"admin:{PASSWORD}".encode()).decode()
    said = dict(re.findall(r'(\w+)="?([^",]*)', header))
    if "response" not in said:
        return False
    secret, action = md5("admin", "cam", PASSWORD), md5(method, said["uri"])
    return said["response"] == md5(secret, "n0", said["nc"], said["cnonce"], "auth", action)


class Quiet(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):  # Clients hang up on streams.
            super().handle()

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)


class _HttpCamera(Quiet):
    """/LOGIN/WHAT, where LOGIN is open, basic, digest or query."""

    def do_GET(self):
        url = urlsplit(self.path)
        _, login, what = url.path.split("/")
        header = self.headers.get("Authorization", "")
        self.server.logins.append(header)
        if login in CHALLENGES and not is_logged_in(header, "GET", login):
            self.reply(401, WWW_Authenticate=CHALLENGES[login])
        elif login == "query" and parse_qs(url.query).get("pwd") != [PASSWORD]:
            self.reply(403)
        else:
            getattr(self, f"send_{what.partition('.')[0]}", lambda: self.reply(404))()

    def send_snapshot(self):
        self.reply(200, jpeg(), Content_Type="image/jpeg")

    def send_stream(self, first=b"--edge\r\n", count=250):
        self.reply(200, first, Content_Type="multipart/x-mixed-replace; boundary=edge")
        for number in range(count):
            self.wfile.write(b"Content-Type: image/jpeg\r\n\r\n" + jpeg(number) + b"\r\n--edge\r\n")
            if self.server.closing.wait(0.02):
                return

    def send_no_first_boundary(self):
        self.send_stream(first=b"")

    def send_short(self):
        self.send_stream(count=5)

    def send_freezes(self):
        self.send_stream(count=5)
        self.server.closing.wait()

    def send_babbles(self):
        self.send_stream(count=5)
        while not self.server.closing.wait(0.02):
            self.wfile.write(b"--edge\r\n")

    def send_page(self):
        self.reply(200, b"<html>Welcome</html>", Content_Type="text/html")

    def send_wide(self):
        self.reply(200, jpeg(size=(8200, 8)))

    def send_endless(self):
        self.reply(200, jpeg()[:-2])
        while not self.server.closing.is_set():
            self.wfile.write(bytes(2**20))

    def send_busy(self):
        self.reply(503)

    def send_moved(self):
        self.reply(302, Location="/open/stream")

    def send_elsewhere(self):
        self.reply(302, Location=f"http://localhost:{self.server.server_port}/open/stream")


def http_camera():
    server = ThreadingHTTPServer(("127.0.0.1", 0), _HttpCamera)
    server.logins, server.url = [], f"http://127.0.0.1:{server.server_port}"
    return serving(server)


class _RtspDoor(socketserver.StreamRequestHandler):
    def handle(self):
        while request := "".join(iter(lambda: self.rfile.readline().decode().strip("\r\n\t ") + "\n", "\n")):
            headers = dict(line.split(": ", 1) for line in request.splitlines()[1:])
            is_in = is_logged_in(headers.get("Authorization", ""), request.split()[0], self.server.scheme)
            status = "404 Not Found" if is_in else "401 Unauthorized"
            challenge = f"WWW-Authenticate: {CHALLENGES[self.server.scheme]}"
            self.wfile.write(f"RTSP/1.0 {status}\r\nCSeq: {headers['CSeq']}\r\n{challenge}\r\n\r\n".encode())


def rtsp_door(scheme):
    """Checks a login, and has no streams. MediaMTX takes no password that has a colon."""
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _RtspDoor)
    server.scheme = scheme
    return serving(server)


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.behind)) as camera, suppress(ConnectionError):
            other = {camera: self.request, self.request: camera}
            while data := (ready := select.select(other, [], [])[0][0]).recv(2**16):
                other[ready].sendall(data.replace(b"sprop-", b"xxxxx-"))


def terse_relay(port):
    """Passes RTSP on, but leaves the video's parameters out of the description, as cheap cameras do."""
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Relay)
    server.behind = port
    return serving(server)
