"""Certificate pinning, for each kind of encrypted connection."""

import errno

import pytest

from camera.config import CameraConfig, CameraRegistry
from camera.sources import SourceError, open_stream
from camera.sources.certificates import FILE_NAME, PinStore
from camera.sources.probe import probe_camera
from tests.camera.sources.mocks import (
    PASSWORD,
    Certificate,
    encrypt,
    http_camera,
    rtsp_login_server,
    rtsp_redirect,
)
from tests.camera.sources.onvif_mock import onvif_camera

KINDS = {
    "https": (http_camera, "/basic/stream"),
    "rtsps": (lambda: rtsp_login_server("basic"), "/live"),
    "onvifs": (lambda: onvif_camera("not a stream"), ""),
}


@pytest.fixture(scope="module")
def certificates(tmp_path_factory, program):
    program("openssl")
    return [Certificate(tmp_path_factory.mktemp("tls") / "camera.pem") for _ in range(2)]


def camera_at(server, scheme="https", path="/basic/stream", host="127.0.0.1"):
    url = f"{scheme}://{host}:{server.server_address[1]}{path}"
    return CameraConfig(name="Front door", url=url, user="admin", password=PASSWORD)


def connect(camera, pins):
    """Returns the error, if any."""
    try:
        with open_stream(camera, pins=pins):
            return None
    except SourceError as error:
        return error


@pytest.mark.parametrize("scheme", KINDS)
def test_nothing_is_sent_to_a_changed_certificate_until_it_is_accepted(tmp_path, certificates, scheme):
    (mock, path), (old, new) = KINDS[scheme], certificates
    with mock() as server:
        camera, pins = camera_at(encrypt(server, old), scheme, path), PinStore(tmp_path)
        connect(camera, pins)
        assert any(server.logins)
        server.certificates, server.logins = [new], []
        for store in (pins, PinStore(tmp_path), PinStore(tmp_path, read_only=True)):
            error = connect(camera, store)
            assert (error.kind, server.logins) == ("certificate", [])
        assert "gatepost camera trust 'Front door'" in str(error)
        [pin] = pins.of_camera(camera)
        assert (pin.fingerprint, pin.new_fingerprint) == (old.fingerprint, new.fingerprint)
        assert not PinStore(tmp_path).accept(camera, "AB" * 32)
        assert PinStore(tmp_path).accept(camera, new.fingerprint.replace(":", "").lower())
        connect(camera, pins)
        assert any(server.logins)
        server.certificates = [old]
        assert connect(camera, pins).kind == "certificate"


@pytest.mark.parametrize("scheme", ["https", "onvifs"])
def test_the_connection_that_carries_the_password_is_the_one_checked(tmp_path, certificates, scheme):
    """The first request has no login, and the certificate changes before the second."""
    mock, path = KINDS[scheme]
    with mock() as server:
        camera = camera_at(encrypt(server, *certificates), scheme, path)
        assert connect(camera, PinStore(tmp_path)).kind == "certificate"
    assert server.logins == [""]


@pytest.mark.parametrize("scheme", ["rtsp", "rtsps"])
def test_a_redirect_takes_no_login_to_an_unchecked_certificate(tmp_path, certificates, scheme):
    with rtsp_login_server("basic") as login_server:
        target = camera_at(encrypt(login_server, certificates[1]), "rtsps", "/live")
        with rtsp_redirect(target.url) as server:
            if scheme == "rtsps":
                encrypt(server, certificates[0])
            error = connect(camera_at(server, scheme, "/live"), PinStore(tmp_path))
    assert ("redirects elsewhere" in str(error), login_server.logins) == (True, [])


def test_only_a_public_certificate_is_renewed_without_asking(tmp_path, certificates, monkeypatch):
    authority, self_signed = certificates
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.pem))
    first, renewed = (Certificate(tmp_path / f"{name}.pem", authority) for name in ("first", "renewed"))
    other_name = Certificate(tmp_path / "other-name.pem", authority, "other.example")
    other_issuer = Certificate(tmp_path / "other-issuer.pem", self_signed)

    def is_refused(*shown):
        server.certificates, server.logins = list(shown), []
        error = connect(camera, PinStore(tmp_path))
        assert bool(error) != any(server.logins)
        return error is not None and error.kind == "certificate"

    with http_camera() as server:
        camera = camera_at(encrypt(server, first), host="localhost")
        assert not is_refused(first)
        assert all(map(is_refused, (other_name, other_issuer, self_signed)))
        assert is_refused(self_signed, renewed)  # The valid one is shown only to the second connection.
        assert not is_refused(renewed)
        [pin] = PinStore(tmp_path).of_camera(camera)
        assert (pin.fingerprint, pin.new_fingerprint) == (renewed.fingerprint, None)
        assert is_refused(self_signed)
        assert PinStore(tmp_path).accept(camera, self_signed.fingerprint)
        assert not is_refused(self_signed)
        assert is_refused(renewed)


def test_a_full_disk_stops_no_camera_and_the_pin_still_holds(tmp_path, certificates, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with http_camera() as server:
        camera, pins = camera_at(encrypt(server, certificates[0])), PinStore(tmp_path)
        with monkeypatch.context() as full:
            full.setattr("common.json_file.write_private", fail)
            assert connect(camera, pins) is None
            server.certificates = certificates[1:]
            assert connect(camera, pins).kind == "certificate"
        connect(camera, pins)
    assert PinStore(tmp_path).of_camera(camera)[0].fingerprint == certificates[0].fingerprint


def test_a_damaged_file_trusts_nothing_new_and_stops_no_running_camera(tmp_path, certificates):
    with http_camera() as server:
        camera, running = camera_at(encrypt(server, certificates[0])), PinStore(tmp_path)
        connect(camera, running)
        (tmp_path / FILE_NAME).write_text("{")
        assert connect(camera, running) is None
        server.logins = []
        assert f"{FILE_NAME} cannot be read" in str(connect(camera, PinStore(tmp_path)))
        assert server.logins == []


def test_a_pin_lasts_as_long_as_a_camera_uses_its_host(tmp_path, certificates):
    with http_camera() as server:
        camera = camera_at(encrypt(server, certificates[0]))
        probe_camera([camera], PinStore(tmp_path, read_only=True))
        assert not (tmp_path / FILE_NAME).exists()
        CameraRegistry(tmp_path).add(probe_camera([camera], PinStore(tmp_path)).camera)
        server.certificates = certificates[1:]
        assert probe_camera([camera], PinStore(tmp_path)).main.kind == "certificate"
        CameraRegistry(tmp_path).remove(camera.name)
        assert probe_camera([camera], PinStore(tmp_path)).main.width == 64
