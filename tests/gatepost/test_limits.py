"""Input past each limit of the design, given to real processes that have a cap on their memory.

They have the real models' code, but no model and no way to get one. So a refusal that names its limit was
made before any model was asked for.
"""

import base64
import io
import json
import os
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import av
import httpx2
import pytest
from PIL import Image

from tests.gatepost.conftest import ROOT
from tests.gatepost.server.waiting import until
from tests.web.unfinished import headers_sent

pytestmark = pytest.mark.slow

MB = 10**6
CAP_MB = 512
"""Of each process's heap, stacks and other private memory. Only Linux enforces it."""
HUGE = 16_000
"""The side of an image whose pixels alone would be past the cap."""
JSON = {"Content-Type": "application/json"}
CHAT = "/v1/chat/completions"


def capped(folder, *command, **options):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GATEPOST_")} | {
        "GATEPOST_DATA": str(folder / "data"),
        "GATEPOST_CACHE": str(folder / "cache"),
        "GATEPOST_MEMORY": "8GB",
        "HF_HUB_CACHE": str(folder / "hub"),
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": str(ROOT),
        # Or what libraries set aside for each core would count, and the cap would depend on the machine.
        "OPENBLAS_NUM_THREADS": "1",
        "MALLOC_ARENA_MAX": "2",
    }
    shell = ["sh", "-c", f'ulimit -s 2048 && ulimit -d {CAP_MB * 1024} && exec "$@"', "sh"]
    return subprocess.Popen(
        [*shell, sys.executable, *command],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        **options,
    )


def outcome(folder, *command):
    with capped(folder, *command, stderr=subprocess.PIPE) as process:
        out, err = process.communicate()
    return process.returncode, out, err


def small(kind):
    Image.new("RGB", (16, 16)).save(encoded := io.BytesIO(), kind)
    return bytearray(encoded.getvalue())


def jpeg_claiming(side):
    jpeg = small("JPEG")
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, side, side)
    return bytes(jpeg)


def png_claiming(side):
    png = small("PNG")
    struct.pack_into(">II", png, 16, side, side)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    return bytes(png)


def webp_claiming(side):
    """Lossless and of one colour, which takes no bits for a pixel, so it is whole at any size."""
    Image.new("RGB", (16, 16)).save(encoded := io.BytesIO(), "WEBP", lossless=True)
    struct.pack_into("<I", webp := bytearray(encoded.getvalue()), 21, (side - 1) | (side - 1) << 14)
    return bytes(webp)


def video_claiming(side, stated_side):
    """Its container states one size, and its frames claim another."""
    with av.open(encoded := io.BytesIO(), "w", "avi") as container:
        stream = container.add_stream("mjpeg", rate=5)
        stream.width, stream.height, stream.pix_fmt = 16, 16, "yuvj420p"
        for number in range(10):
            packet = av.Packet(jpeg_claiming(side))
            packet.stream, packet.pts, packet.dts = stream, number, number
            container.mux(packet)
    avi = bytearray(encoded.getvalue())
    struct.pack_into("<II", avi, avi.index(b"strf") + 12, stated_side, stated_side)
    return bytes(avi)


IMAGES = {
    "just.png": png_claiming(8193),
    "huge.png": png_claiming(HUGE),
    "huge.jpg": jpeg_claiming(HUGE),
    "huge.webp": webp_claiming(HUGE),
}
VIDEOS = {"huge.avi": video_claiming(HUGE, HUGE), "lying.avi": video_claiming(HUGE, 16)}


@pytest.mark.xfail(sys.platform != "linux", reason="macOS does not count mapped memory", strict=False)
def test_the_cap_would_stop_a_huge_image_from_being_decoded(tmp_path):
    (tmp_path / "huge.jpg").write_bytes(IMAGES["huge.jpg"])
    decode = "from PIL import Image; Image.MAX_IMAGE_PIXELS = None; Image.open('huge.jpg').load()"
    assert "MemoryError" in outcome(tmp_path, "-c", decode)[2]


@pytest.mark.parametrize(
    ("command", "limit"),
    [
        *((["analyze", name], "8192") for name in VIDEOS),
        (["look", "huge.avi", "is it dark?"], "8192"),
        (["look", "huge.png", "is it dark?"], "each side of a picture may be at most 8192"),
        (["search", "--image", "just.png"], "8192"),
        (["search", "--image", "huge.webp"], "8192"),
        (["generate", "hi", "--image", "huge.jpg"], "8192"),
        (["generate", "hi", *["--image", "small.png"] * 33], "32 times"),
        (["generate", "hi", "--schema", "deep.json"], "32 levels"),
        (["ask", "x" * 2001], "2,000"),
        (["look", "small.png", "x" * 2001], "2,000"),
        (["rule", "add", "x" * 2001, "--yes"], "2,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(word[:10] for word in value[:4]),
)
def test_a_command_refuses_and_names_the_limit(tmp_path, command, limit):
    others = {"small.png": small("PNG"), "deep.json": b'{"a":' * 33 + b"1" + b"}" * 33}
    for name, content in (IMAGES | VIDEOS | others).items():
        (tmp_path / name).write_bytes(content)
    status, _, err = outcome(tmp_path, "-m", "gatepost", *command)
    [line] = err.splitlines()
    assert (status, limit in line) == (2, True), line


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """An admin's client of the real `serve`, all of whose processes must last to the end."""
    folder = tmp_path_factory.mktemp("capped")
    token = outcome(folder, "-m", "gatepost", "token", "create", "tests", "--role", "admin")[1].strip()
    with capped(folder, "-m", "gatepost", "serve", "--port", "0", "--json") as process:
        try:
            url, headers = json.loads(process.stdout.readline())["url"], {"Authorization": f"Bearer {token}"}
            with httpx2.Client(base_url=url, headers=headers, trust_env=False, timeout=120) as client:
                client.begin = lambda path, length, token=token: headers_sent(url, token, path, length)
                yield client
                assert [each["restarts"] for each in client.get("/api/system").json()["processes"]] == [0] * 4
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.fixture(scope="module")
def phone_token(server):
    return server.post("/api/cameras/pair", json={"name": "hall"}).json()["token"]


def assert_refused(answer, status, limit):
    assert (answer.status_code, limit in answer.text) == (status, True), answer.text


def assert_refused_unread(beginning, status, limit):
    with beginning as connection:
        answer = connection.getresponse()
        assert_refused(httpx2.Response(answer.status, content=answer.read()), status, limit)


def showing(*images):
    urls = [f"data:image/png;base64,{base64.b64encode(each).decode()}" for each in images]
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": u} for u in urls]}]}


@pytest.mark.parametrize("path", ["/api/ask", CHAT])
def test_json_past_its_size(server, path):
    assert_refused_unread(server.begin(path, 32 * MB + 1), 413, "32 MB")
    of_no_stated_length = (b" " * MB for _ in range(33))
    assert_refused(server.post(path, content=of_no_stated_length, headers=JSON), 413, "32 MB")


@pytest.mark.parametrize("path", ["/api/ask", CHAT])
@pytest.mark.parametrize(
    ("unit", "status", "limit"),
    [(b"[", 400, "32 levels"), (b"{},", 413, "50,000 values"), (b'""  ', 413, "50,000 values")],
)
def test_json_of_the_full_size_that_would_take_far_more_to_parse(server, path, unit, status, limit):
    body = b"[" + unit * (32 * MB // len(unit) - 1)
    assert_refused(server.post(path, content=body, headers=JSON), status, limit)


@pytest.mark.parametrize("path", ["/api/ask", "/api/rules"])
@pytest.mark.parametrize("length", [2001, 31 * MB])
def test_a_question_or_a_rule_past_its_length(server, path, length):
    assert_refused(server.post(path, json={"text": "x" * length}), 400, "2,000")


def test_many_full_bodies_that_together_exceed_the_cap(server):
    body = json.dumps(showing(*[bytes(700_000)] * 33)).encode()
    with ThreadPoolExecutor(24) as threads:
        answers = list(threads.map(lambda _: server.post(CHAT, content=body, headers=JSON), range(24)))
    assert len(body) * len(answers) > CAP_MB * 2**20
    for answer in answers:
        assert_refused(answer, *((429, "64 MB") if answer.status_code == 429 else (400, "32 pictures")))


def test_refused_bodies_are_freed(server):
    body = json.dumps({"text": "x" * 31 * MB}).encode()
    for path in ("/api/ask", "/api/rules", CHAT) * 8:
        assert server.post(path, content=body, headers=JSON).status_code == 400


def test_too_many_images(server):
    assert_refused(server.post(CHAT, json=showing(*[small("PNG")] * 33)), 400, "32 pictures")


@pytest.mark.parametrize("name", IMAGES)
def test_a_chat_image_past_its_size(server, name):
    assert_refused(server.post(CHAT, json=showing(IMAGES[name])), 400, "8192")


def test_a_phone_frame_past_its_size(server, phone_token):
    path, headers = "/api/phone/pictures", {"Authorization": f"Bearer {phone_token}"}
    assert_refused(server.post(path, content=IMAGES["huge.jpg"], headers=headers), 400, "8192")
    assert_refused_unread(server.begin(path, 8 * MB + 1, phone_token), 413, "8 MB")


def test_an_upload_past_its_size(server):
    assert_refused_unread(server.begin("/api/uploads?name=a.mp4", 16_000 * MB + 1), 413, "16 GB")


@pytest.mark.parametrize("name", VIDEOS)
def test_an_upload_whose_frames_are_past_their_size(server, name):
    assert server.post("/api/uploads", params={"name": name}, content=VIDEOS[name]).status_code == 202
    [note] = until(lambda: server.get("/api/uploads").json()["uploads"][0]["notes"])
    assert "8192" in note


def test_many_failed_logins(server):
    """Each check of a password takes 32 MB."""
    guess = {"name": "owner", "password": "a wrong one"}
    with ThreadPoolExecutor(30) as threads:
        answers = list(threads.map(lambda _: server.post("/api/login", json=guess), range(30)))
    assert sorted(answer.status_code for answer in answers) == [401] * 10 + [429] * 20
    assert_refused(max(answers, key=lambda answer: answer.status_code), 429, "10 failed logins a minute")
