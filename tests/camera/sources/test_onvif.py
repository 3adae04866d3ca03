"""Stream lookup, against a mock."""

import logging
from types import SimpleNamespace

import pytest

from camera.config import CameraConfig
from camera.sources import SourceError, open_stream
from camera.sources.certificates import CertificateChecker, PinStore
from camera.sources.onvif import find_streams
from camera.sources.url import CameraUrl
from tests.camera.sources.mocks import PASSWORD, http_camera, leaks
from tests.camera.sources.onvif_mock import onvif_camera
from tests.support.rtsp_server import free_port

CHECKER = CertificateChecker(PinStore(), "Porch")


@pytest.fixture(autouse=True)
def no_proxy_is_used_and_no_password_logged(monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    yield
    assert not leaks("".join(record.getMessage() for record in caplog.get_records("call")))


@pytest.mark.parametrize(("age", "digest"), [("new", False), ("old", True), ("oldest", False)])
def test_the_main_and_sub_streams_are_found_on_the_host_that_was_asked(age, digest):
    with onvif_camera(age=age, digest=digest) as camera:
        streams = find_streams(CameraUrl(camera.url, "admin", PASSWORD), 5, CHECKER)
    assert streams == tuple(
        CameraUrl(f"rtsp://127.0.0.1:8554/{n}", "admin", PASSWORD) for n in ("main", "sub")
    )


def main_stream(camera, password=PASSWORD):
    return find_streams(CameraUrl(camera.url, "admin", password), 20, CHECKER)[0].url


@pytest.mark.parametrize("failure", ["GetProfiles", "GetStreamUri", "empty", 404, 401])
def test_media_is_used_instead_of_a_media2_that_fails(failure, caplog):
    with onvif_camera(age="new", media2_fails=failure) as camera:
        assert main_stream(camera) == "rtsp://127.0.0.1:8554/main"
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_service_on_another_port_is_called_there():
    with onvif_camera() as media, onvif_camera(media_port=media.server_port) as camera:
        assert main_stream(camera) == "rtsp://127.0.0.1:8554/main"


def test_each_login_is_dated_by_the_cameras_running_clock(monkeypatch):
    with onvif_camera(delay_s=7) as camera:
        clock = SimpleNamespace(monotonic=lambda: camera.elapsed_s)
        monkeypatch.setattr("camera.sources.onvif.time", clock)
        assert main_stream(camera) == "rtsp://127.0.0.1:8554/main"
    assert camera.elapsed_s == 28


def test_a_wrong_password_in_digest_mode_is_named_and_tried_too_seldom_to_lock_the_account():
    open_actions = ("GetSystemDateAndTime", "GetServices", "GetCapabilities")
    with onvif_camera(age="new", digest=True, open_actions=open_actions) as camera:
        assert main_stream(camera) == "rtsp://127.0.0.1:8554/main"
        camera.logins.clear()
        with pytest.raises(SourceError, match="wrong user name or password"):
            main_stream(camera, "wrong")
    assert len([login for login in camera.logins if login.startswith("Digest")]) == 2


def test_a_password_in_the_stated_address_is_taken_out():
    with onvif_camera("rtsp://localhost/{}?pwd=s3c%40other") as camera:
        main, _ = find_streams(CameraUrl(camera.url, "admin", PASSWORD), 5, CHECKER)
    assert main == CameraUrl("rtsp://127.0.0.1/main?pwd={password}", "admin", "s3c@other")


def test_a_camera_that_was_off_when_added_is_looked_up_on_connecting():
    with http_camera() as web, onvif_camera(f"{web.url}/basic/stream?{{}}") as camera:
        config = CameraConfig(name="gate", url=camera.url, user="admin", password=PASSWORD)
        with open_stream(config) as stream:
            assert stream.video.width == 64


def test_each_failure_is_told_apart():
    def failure_of(url, password=PASSWORD):
        with pytest.raises(SourceError) as caught:
            find_streams(CameraUrl(url, "admin", password), 5, CHECKER)
        assert caught.value.__context__ is None
        return caught.value.kind

    with onvif_camera("webcam:{}") as camera:
        assert failure_of(camera.url, "wrong") == "password"
        assert failure_of(f"{camera.url}/elsewhere") == "path"
        assert failure_of(camera.url) == "unsupported"
    assert failure_of(f"onvif://127.0.0.1:{free_port()}") == "unreachable"
