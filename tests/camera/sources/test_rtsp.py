"""RTSP cameras, against a real server."""

import logging
import socket
import subprocess
from contextlib import suppress
from itertools import islice

import av
import pytest

from camera.config import CameraConfig
from camera.sources import SourceError, open_stream
from camera.sources.rtsp import RtspProxy
from camera.sources.url import CameraUrl
from tests.camera.sources.mocks import (
    PASSWORD,
    digest_challenge,
    digest_front,
    http_camera,
    leaks,
    relay_without_parameters,
    rtsp_login_server,
    write_video,
)
from tests.support.rtsp_server import RtspServer, free_port

SERVER_PASSWORD = PASSWORD.replace(":", "")


@pytest.fixture(scope="module")
def server(tmp_path_factory, program):
    program("mediamtx"), program("ffmpeg")
    folder = tmp_path_factory.mktemp("rtsp")
    pem = folder / "camera.pem"
    key = ["-newkey", "rsa:2048", "-nodes", "-keyout", pem, "-out", pem, "-subj", "/CN=camera"]
    subprocess.run([program("openssl"), "req", "-x509", *key], check=True, capture_output=True)
    with RtspServer(folder, password=SERVER_PASSWORD, udp=True, certificate=pem) as server:
        server.publish("h264", write_video(folder / "h264.mkv", sound=True))
        server.publish("hevc", write_video(folder / "hevc.mkv", "libx265"))
        server.publish("wide", write_video(folder / "wide.mkv", size="8208x16"))
        yield server


def camera(url, password=SERVER_PASSWORD, **options):
    return CameraConfig(name="gate", url=url, user="admin", password=password, **options)


def first_frame(stream):
    return next(frame for packet in stream.packets() for frame in packet.decode())


def failure_of(config, **options):
    with pytest.raises(SourceError) as caught, open_stream(config, **options):
        pass
    assert caught.value.__context__ is None
    assert not leaks(repr(caught.value), config.password or PASSWORD)
    return caught.value


@pytest.mark.parametrize(
    ("codec", "transport", "is_encrypted"),
    [("h264", "udp", False), ("hevc", "tcp", False), ("h264", "tcp", True)],
)
def test_frames_arrive_and_ffmpeg_logs_no_password(server, caplog, codec, transport, is_encrypted):
    url = server.tls_url(codec) if is_encrypted else server.url(codec)
    caplog.set_level(logging.DEBUG, "libav")
    av.logging.set_level(av.logging.DEBUG)
    try:
        with open_stream(camera(url, transport=transport)) as stream:
            assert (stream.video.codec.name, stream.audio, stream.has_timestamps) == (codec, None, True)
            assert stream.step_s == pytest.approx(0.1, rel=0.05)
            assert first_frame(stream).width == 320
            assert not leaks(repr(stream), SERVER_PASSWORD)
    finally:
        av.logging.set_level(None)
    assert "SDP" in caplog.text
    assert not leaks(caplog.text, SERVER_PASSWORD)


def test_sound_comes_when_asked_for_and_the_substream_is_another_stream(server):
    config = camera(server.url("h264"), substream_url=server.url("hevc"), audio=True)
    with open_stream(config) as stream:
        assert {packet.stream for packet in islice(stream.packets(), 12)} == {stream.video, stream.audio}
    with open_stream(config, substream=True) as stream:
        assert stream.video.codec.name == "hevc"


def test_a_camera_that_describes_its_video_only_at_keyframes_is_waited_for(server, tmp_path):
    server.publish("sparse", write_video(tmp_path / "sparse.mkv", gop=40))
    with open_stream(camera(server.url("sparse"))):
        pass  # Now the first keyframe has gone by, and the next is further off than the timeout.
    with relay_without_parameters(server.port) as relay:
        url = f"rtsp://127.0.0.1:{relay.server_address[1]}/sparse"
        with open_stream(camera(url), timeout_s=1.5) as stream:
            assert stream.video.width == 320
            assert stream.video.codec_context.extradata
    server.unpublish("sparse")


def test_each_way_of_failing_to_open_is_told_apart(server):
    assert failure_of(camera(server.url("h264"), PASSWORD)).kind == "password"
    assert failure_of(camera(server.url("nothing"))).kind == "path"
    assert failure_of(camera(f"rtsp://127.0.0.1:{free_port()}/h264")).kind == "unreachable"
    assert "limit is 8192" in str(failure_of(camera(server.url("wide"))))
    assert "limit of 127" in str(failure_of(camera(server.url("h264"), "#" * 50)))
    with http_camera() as web:
        assert failure_of(camera(web.url.replace("http", "rtsp") + "/h264")).kind == "unsupported"
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"rtsp://127.0.0.1:{mute.getsockname()[1]}/h264"
        assert "no answer" in str(failure_of(camera(url), timeout_s=0.3))


@pytest.mark.parametrize("scheme", ["basic", "digest"])
def test_a_password_with_every_awkward_character_is_accepted(scheme):
    with rtsp_login_server(scheme) as door:
        url = f"rtsp://127.0.0.1:{door.server_address[1]}/live"
        assert failure_of(camera(url, PASSWORD)).kind == "path"
        assert failure_of(camera(url, PASSWORD.replace("%41", "A"))).kind == "password"


@pytest.fixture(scope="module")
def open_server(tmp_path_factory, program):
    program("mediamtx"), program("ffmpeg")
    folder = tmp_path_factory.mktemp("open")
    with RtspServer(folder) as server:
        server.publish("live", write_video(folder / "live.mkv"))
        yield server


MD5, SHA256 = digest_challenge("MD5"), digest_challenge("SHA-256")


@pytest.mark.parametrize(
    ("challenges", "options"),
    [
        ([SHA256], {"transport": "udp"}),
        ([MD5, SHA256], {}),
        ([SHA256, MD5], {}),
        ([f"{MD5}, {SHA256}", 'Basic realm="IP Camera"'], {}),
        ([digest_challenge("SHA-256", ', qop="auth,auth-int"')], {"renews": True}),
    ],
)
def test_a_camera_that_offers_sha256_connects(open_server, challenges, options):
    with digest_front(open_server.port, challenges, renews=options.get("renews")) as front:
        url = f"rtsp://127.0.0.1:{front.server_address[1]}/live"
        with open_stream(camera(url, PASSWORD, transport=options.get("transport", "tcp"))) as stream:
            assert first_frame(stream).width == 320
    assert all(uri.startswith(url) for uri, _ in front.attempts)


@pytest.mark.parametrize("challenge", [MD5, SHA256])
def test_a_wrong_password_is_tried_only_once(open_server, challenge):
    with digest_front(open_server.port, [challenge]) as front:
        assert failure_of(camera(f"rtsp://127.0.0.1:{front.server_address[1]}/live")).kind == "password"
    assert len(front.attempts) == 1


def test_an_unknown_digest_says_what_to_choose_and_does_not_fall_back_to_basic(open_server):
    with digest_front(open_server.port, [digest_challenge("SM3"), 'Basic realm="a"']) as front:
        failure = failure_of(camera(f"rtsp://127.0.0.1:{front.server_address[1]}/live", PASSWORD))
    assert "digest with MD5" in str(failure)
    assert front.attempts == []


def test_the_proxy_logs_in_only_for_the_client_that_knows_its_secret():
    def status_of(url):
        with socket.create_connection(("127.0.0.1", CameraUrl(proxy.url).port)) as client:
            client.sendall(f"DESCRIBE {url} RTSP/1.0\r\nCSeq: 7\r\n\r\n".encode())
            with suppress(ConnectionResetError):
                return client.recv(1000).split()[1:2]
        return []

    with rtsp_login_server("basic") as door:
        address = CameraUrl(f"rtsp://127.0.0.1:{door.server_address[1]}/live", "admin", PASSWORD)
        with RtspProxy(socket.create_connection(door.server_address), address, 20, skip_md5=False) as proxy:
            assert (status_of(address.url), door.logins) == ([], [])
            assert status_of(proxy.url) == [b"404"]


def test_the_proxy_does_not_take_a_request_from_the_camera_for_a_reply():
    ours, camera_end = socket.socketpair()
    with (
        camera_end,
        RtspProxy(ours, CameraUrl("rtsp://127.0.0.1/live"), 20, skip_md5=False) as proxy,
        socket.create_connection(("127.0.0.1", CameraUrl(proxy.url).port), 20) as client,
    ):
        client.sendall(f"DESCRIBE {proxy.url} RTSP/1.0\r\nCSeq: 7\r\n\r\n".encode())
        assert b"CSeq: 1\r\n" in camera_end.recv(1000)
        camera_end.sendall(request := b"OPTIONS * RTSP/1.0\r\nCSeq: 1\r\n\r\n")
        assert client.recv(1000) == request
        camera_end.sendall(b"RTSP/1.0 200 OK\r\nCSeq: 1\r\n\r\n")
        assert client.recv(1000) == b"RTSP/1.0 200 OK\r\nCSeq: 7\r\n\r\n"


def test_a_freeze_and_a_restart_give_different_errors_and_the_camera_reopens(server):
    config = camera(server.url("h264"))
    with open_stream(config, timeout_s=2) as stream:
        server.freeze()
        try:
            with pytest.raises(SourceError) as frozen:
                list(stream.packets())
        finally:
            server.thaw()
    with open_stream(config) as stream:
        server.restart()
        with pytest.raises(SourceError) as restarted:
            list(stream.packets())
    assert (frozen.value.kind, restarted.value.kind) == ("silent", "ended")
    assert (frozen.value.__context__, restarted.value.__context__) == (None, None)
    with open_stream(config) as stream:
        assert first_frame(stream).width == 320
