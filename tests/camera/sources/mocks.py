"""Stand-ins for cameras on loopback, and the media that they send."""

import base64
import hashlib
import io
import re
import select
import socket
import socketserver
import ssl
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
    image = io.BytesIO()
    Image.new("RGB", size, (shade,) * 3).save(image, "JPEG", **options)
    return image.getvalue()


def write_video(path, codec="libx264", size="320x180", *, sound=False, gop=5):
    """Ten frames a second. Each keyframe describes the video afresh, as a camera's does."""
    inputs = ["-f", "lavfi", "-i", f"testsrc=s={size}:r=10:d=4"]
    inputs += ["-f", "lavfi", "-i", "sine=r=8000:d=4", "-c:a", "pcm_mulaw"] if sound else []
    encoding = ["-c:v", codec, "-preset", "ultrafast", "-pix_fmt", "yuv420p", "-bf", "0", "-g", str(gop)]
    encoding += ["-bsf:v", "dump_extra"]
    subprocess.run(["ffmpeg", "-v", "error", *inputs, *encoding, path], check=True, capture_output=True)
    return path


class Certificate:
    """A self-signed certificate, as a camera makes for itself, or one that `issuer` signed for a `name`."""

    def __init__(self, pem, issuer=None, name="localhost"):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", pem]
        signing = ["-subj", "/CN=camera", "-addext", "keyUsage=digitalSignature,keyCertSign"]
        if issuer:
            signing = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name}", "-CA", issuer.pem]
            signing += ["-addext", "basicConstraints=CA:FALSE"]
        subprocess.run(
            ["openssl", "req", "-x509", *key, "-out", pem, *signing],
            check=True,
            capture_output=True,
        )
        shown = subprocess.check_output(
            ["openssl", "x509", "-in", pem, "-noout", "-fingerprint", "-sha256"], text=True
        )
        self.pem, self.fingerprint = pem, shown.strip().partition("=")[2]
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.load_cert_chain(pem)


def encrypt(server, *certificates):
    """Each connection gets the next of `server.certificates`, and the last is kept."""
    server.certificates, accept = list(certificates), server.get_request

    def get_request():
        connection, peer = accept()
        waiting = server.certificates
        return (waiting.pop(0) if len(waiting) > 1 else waiting[0]).context.wrap_socket(
            connection, True
        ), peer

    server.get_request = get_request
    return server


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
    fields = dict(re.findall(r'(\w+)="?([^",]*)', header))
    if "response" not in fields:
        return False
    secret, action = md5("admin", "cam", PASSWORD), md5(method, fields["uri"])
    return fields["response"] == md5(secret, "n0", fields["nc"], fields["cnonce"], "auth", action)


class Quiet(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError, ssl.SSLError):  # Clients hang up on streams.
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

    def send_sends_junk(self):
        self.send_stream(count=5)
        while not self.server.closing.wait(0.02):
            self.wfile.write(b"--edge\r\n")

    def send_video(self):
        """As a Reolink does: no length, and a type that says nothing."""
        self.reply(200, self.server.video, Content_Type="application/octet-stream")

    def send_video_freezes(self):
        self.send_video()
        self.server.closing.wait()

    def send_video_sends_junk(self):
        self.send_video()
        while not self.server.closing.wait(0.02):
            self.wfile.write(bytes(64))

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


def read_rtsp(file):
    """The next request's text, or "" at the end. Media packets are skipped."""
    while (first := file.read(1)) == b"$":
        file.read(int.from_bytes(file.read(3)[1:]))
    lines = iter(lambda: file.readline().decode().strip("\r\n\t ") + "\n", "\n")
    return first.decode() + "".join(lines)


class _RtspLogin(socketserver.StreamRequestHandler):
    def handle(self):
        while request := read_rtsp(self.rfile):
            headers = dict(line.split(": ", 1) for line in request.splitlines()[1:])
            self.server.logins.append(headers.get("Authorization", ""))
            is_in = is_logged_in(headers.get("Authorization", ""), request.split()[0], self.server.scheme)
            status = "404 Not Found" if is_in else "401 Unauthorized"
            challenge = f"WWW-Authenticate: {CHALLENGES[self.server.scheme]}"
            self.wfile.write(f"RTSP/1.0 {status}\r\nCSeq: {headers['CSeq']}\r\n{challenge}\r\n\r\n".encode())


class _RtspRedirect(socketserver.StreamRequestHandler):
    def handle(self):
        while request := read_rtsp(self.rfile):
            number = re.search(r"CSeq: (\d+)", request)[1]
            self.wfile.write(
                f"RTSP/1.0 302 Moved\r\nCSeq: {number}\r\nLocation: {self.server.to}\r\n\r\n".encode()
            )


def rtsp_redirect(to):
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _RtspRedirect)
    server.to = to
    return serving(server)


class _DigestFront(socketserver.StreamRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.behind)) as camera, suppress(OSError):
            threading.Thread(target=self.pass_replies, args=(camera,), daemon=True).start()
            nonce = "n0"
            while request := read_rtsp(self.rfile):
                method, uri, _ = request.split(maxsplit=2)
                headers = dict(line.split(": ", 1) for line in request.splitlines()[1:])
                nonce = "n1" if method == "PLAY" and self.server.renews else nonce
                if self.accepts(headers.get("Authorization"), method, uri, nonce):
                    camera.sendall((request + "\n").replace("\n", "\r\n").encode())
                    continue
                offers = "".join(f"WWW-Authenticate: {each}\r\n" for each in self.server.challenges)
                refusal = f"RTSP/1.0 401 Unauthorized\r\nCSeq: {headers['CSeq']}\r\n{offers}\r\n"
                self.wfile.write(refusal.replace("n0", nonce).encode())
            camera.shutdown(socket.SHUT_RDWR)

    def pass_replies(self, camera):
        with suppress(OSError):
            while data := camera.recv(2**16):
                self.request.sendall(data)

    def accepts(self, header, method, uri, nonce):
        if header is None:
            return False
        fields = dict(re.findall(r'(\w+)="?([^",]*)', header))
        algorithm = fields.get("algorithm", "MD5")

        def digest(*parts):
            return hashlib.new(algorithm.replace("-", ""), ":".join(parts).encode()).hexdigest()

        counted = (
            [fields.get(name, "") for name in ("nc", "cnonce", "qop")]
            if "qop" in self.server.challenges[0]
            else []
        )
        right = digest(digest("admin", "IP Camera(A1, B2)", PASSWORD), nonce, *counted, digest(method, uri))
        is_in = fields.get("response") == right and algorithm in "".join(self.server.challenges)
        self.server.attempts.append((uri, is_in))
        return is_in


def digest_challenge(algorithm, more=""):
    """In the form that Hikvision's firmware sends."""
    return f'Digest realm="IP Camera(A1, B2)", nonce="n0", algorithm="{algorithm}", stale="FALSE"{more}'


def digest_front(port, challenges, *, renews=False):
    """Puts a digest login before an RTSP server that has none. With `renews`, PLAY needs a new nonce."""
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _DigestFront)
    server.behind, server.challenges, server.renews, server.attempts = port, challenges, renews, []
    return serving(server)


def rtsp_login_server(scheme):
    """Checks a login, and has no streams. MediaMTX takes no password that has a colon."""
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _RtspLogin)
    server.scheme, server.logins = scheme, []
    return serving(server)


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.behind)) as camera, suppress(ConnectionError):
            other = {camera: self.request, self.request: camera}
            while data := (ready := select.select(other, [], [])[0][0]).recv(2**16):
                other[ready].sendall(data.replace(b"sprop-", b"xxxxx-"))


def relay_without_parameters(port):
    """Passes RTSP on, but leaves the video's parameters out of the description, as cheap cameras do."""
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Relay)
    server.behind = port
    return serving(server)
