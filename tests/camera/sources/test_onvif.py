"""Discovery and stream lookup, against a mock."""

import logging

import pytest

from camera.live.config import CameraConfig
from camera.sources import SourceError, open_stream
from camera.sources.address import Address
from camera.sources.onvif import Discovered, discover, find_streams
from tests.camera.sources.mocks import PASSWORD, http_camera, leaks
from tests.camera.sources.onvif_mock import discoverable, onvif_camera
from tests.rtsp import free_port


@pytest.fixture(autouse=True)
def no_proxy_is_used_and_no_password_logged(monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    yield
    assert not leaks("".join(record.getMessage() for record in caplog.get_records("call")))


def test_a_camera_that_answers_a_probe_is_listed_once():
    with discoverable() as camera:
        found = discover(1, "127.0.0.1", camera.server_address)
    assert found == [Discovered("onvif://127.0.0.1:8899", "Front Gate", "GC-1")]


@pytest.mark.parametrize(("age", "digest"), [("new", False), ("old", True), ("oldest", False)])
def test_the_main_and_sub_streams_are_found_on_the_host_that_was_asked(age, digest):
    with onvif_camera(age=age, digest=digest) as camera:
        streams = find_streams(Address(camera.url, "admin", PASSWORD), 5)
    assert streams == tuple(Address(f"rtsp://127.0.0.1:8554/{n}", "admin", PASSWORD) for n in ("main", "sub"))


def test_a_password_in_the_stated_address_is_taken_out():
    with onvif_camera("rtsp://localhost/{}?pwd=s3c%40other") as camera:
        main, _ = find_streams(Address(camera.url, "admin", PASSWORD), 5)
    assert main == Address("rtsp://127.0.0.1/main?pwd={password}", "admin", "s3c@other")


def test_a_camera_that_was_off_when_added_is_looked_up_on_connecting():
    with http_camera() as web, onvif_camera(f"{web.url}/basic/stream?{{}}") as camera:
        config = CameraConfig(name="gate", url=camera.url, user="admin", password=PASSWORD)
        with open_stream(config) as stream:
            assert stream.video.width == 64


def test_each_failure_is_told_apart():
    def failure_of(url, password=PASSWORD):
        with pytest.raises(SourceError) as caught:
            find_streams(Address(url, "admin", password), 5)
        assert caught.value.__context__ is None
        return caught.value.kind

    with onvif_camera("webcam:{}") as camera:
        assert failure_of(camera.url, "wrong") == "password"
        assert failure_of(f"{camera.url}/elsewhere") == "path"
        assert failure_of(camera.url) == "unsupported"
    assert failure_of(f"onvif://127.0.0.1:{free_port()}") == "unreachable"
