"""Parsing camera URLs as people type them."""

from urllib.parse import quote, unquote, urlsplit

import pytest

from camera.errors import CameraUrlError
from camera.sources.url import CameraUrl, parse_camera_url

AWKWARD = [
    f"{before}{sign}{after}" for sign in "@#/%+?: &" for before, after in (("a", "b"), ("", ""), ("12", "x"))
]
AWKWARD += ["p@ss/w#rd?x", "a@b.c/d", "%41", "100%25", "pä ß", "a/pass=b", "[x]"]


@pytest.mark.parametrize("place", ["127.0.0.1:554/live?channel=1", "cam.test/live", "[::1]:554/live", "cam"])
def test_any_password_raw_or_encoded_is_taken_out_and_put_back_encoded_once(place):
    for password in AWKWARD:
        encoded = quote(password, safe="")
        for typed in (password, encoded):
            inside = parse_camera_url(f"rtsp://admin:{typed}@{place}")
            beside = parse_camera_url(f"rtsp://{place}", "admin", typed)
            wanted = CameraUrl(f"rtsp://{place}", "admin", password)
            assert wanted in inside
            assert wanted in beside
            assert unquote(urlsplit(wanted.secret_url(with_login=True)).password) == password
        assert parse_camera_url(f"rtsp://admin:{encoded}@{place}")[0].password == password
        assert parse_camera_url(f"rtsp://{place}", "admin", password)[0].password == password


@pytest.mark.parametrize(
    ("typed", "url", "password"),
    [
        ("http://cam/snap?usr=a&pwd=p@s/s#&n=1", "http://cam/snap?usr=a&pwd={password}&n=1", "p@s/s#"),
        ("http://cam:81/snap?Password=a%26b", "http://cam:81/snap?Password={password}", "a&b"),
        (
            "rtsp://cam/user=a_password=x_y_channel=1",
            "rtsp://cam/user=a_password={password}_channel=1",
            "x_y",
        ),
        ("rtsp://a:p@ss@cam/s?pwd=p@ss", "rtsp://cam/s?pwd={password}", "p@ss"),
        ("http://cam/snap?user=a&pwd=", "http://cam/snap?user=a&pwd=", None),
        ("http://127.0.0.1:81/still@2x.jpg", "http://127.0.0.1:81/still@2x.jpg", None),
        ("http://cam.test:81/still@2x.jpg", "http://cam.test:81/still@2x.jpg", None),
        ("http://a:b@127.0.0.1/still@2x.jpg", "http://127.0.0.1/still@2x.jpg", "b"),
        (" RTSP://cam/front door#1 ", "rtsp://cam/front%20door%231", None),
        ("/dev/video2", "webcam:/dev/video2", None),
        ("webcam:FaceTime HD", "webcam:FaceTime HD", None),
    ],
)
def test_the_stored_url_holds_no_password_and_reads_back_the_same(typed, url, password):
    address = parse_camera_url(typed)[0]
    assert (address.url, address.password) == (url, password)
    assert parse_camera_url(url) == [CameraUrl(url)]


def test_a_folder_is_stored_by_its_whole_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "inbox").mkdir()
    (tmp_path / "clip.mp4").touch()
    assert parse_camera_url("inbox") == [CameraUrl(f"folder:{tmp_path}/inbox")]
    assert parse_camera_url("./unmounted") == [CameraUrl(f"folder:{tmp_path}/unmounted")]
    with pytest.raises(CameraUrlError):
        parse_camera_url("./clip.mp4")


@pytest.mark.parametrize(
    "typed",
    [
        "",
        "rtsp://",
        "admin:hunter2@cam/live",
        "ftp://admin:hunter2@cam/live",
        "file:///hunter2.mp4",
        "rtsp://admin:hunter2@/live",
        "rtsp://admin:hunter2/live",
        "rtsp://admin:hunter2@cam:99999/live",
        "rtsp://admin:hunter2@[::zz]/live",
        "rtsp://admin:hunter2@cam/live\r\nCSeq: 1",
        "rtsp://admin:hunter2@cam/live?pwd=other",
        "rtsp://admin:hunter2@cam/" + "x" * 2000,
    ],
    ids=lambda typed: typed[:40],
)
def test_a_malformed_address_is_refused_without_being_quoted(typed):
    with pytest.raises(CameraUrlError) as caught:
        parse_camera_url(typed)
    assert "hunter2" not in str(caught.value)
    assert caught.value.__context__ is None
