"""Where the dashboard listens, and its certificate. Whatever is asked for, only loopback is opened."""

import hashlib
import socket
import ssl
import stat
from datetime import timedelta
from types import SimpleNamespace

import pytest
from cryptography import x509

from gatepost.errors import CommandError
from gatepost.serving import door, tls
from gatepost.serving.door import Listening, open_door

INTERFACES = {
    "lo": "127.0.0.1",
    "docker0": "192.0.2.17",
    "unplugged": "192.0.2.9",
    "usb0": "169.254.1.1",
    "eth0": "192.0.2.5",
}


@pytest.fixture
def asked(monkeypatch):
    """The addresses that were to be listened on."""
    hosts, create_server = [], socket.create_server

    def on_loopback(address, **_):
        hosts.append(address[0])
        return create_server(("127.0.0.1", 0))

    addresses = {
        name: [SimpleNamespace(family=socket.AF_INET, address=ip)] for name, ip in INTERFACES.items()
    }
    states = {name: SimpleNamespace(isup=name != "unplugged") for name in INTERFACES}
    monkeypatch.setattr(socket, "create_server", on_loopback)
    monkeypatch.setattr("psutil.net_if_addrs", lambda: addresses)
    monkeypatch.setattr("psutil.net_if_stats", lambda: states)
    return hosts


def names_in(certificate):
    extensions = x509.load_pem_x509_certificate(certificate.file.read_bytes()).extensions
    return {str(name.value) for name in extensions.get_extension_for_class(x509.SubjectAlternativeName).value}


@pytest.mark.parametrize(
    ("host", "listened", "announced", "is_exposed"),
    [
        ("LOCALHOST", "127.0.0.1", "127.0.0.1", False),
        ("[::1]", "::1", "[::1]", False),
        ("192.0.2.17", "192.0.2.17", "192.0.2.17", True),
        ("0.0.0.0", "0.0.0.0", "192.0.2.5", True),
        ("::", "::", "192.0.2.5", True),
    ],
)
def test_a_reachable_address_is_announced_with_a_warning_if_it_is_open_and_plain(
    asked, tmp_path, caplog, host, listened, announced, is_exposed
):
    with open_door(Listening(host, 0), tmp_path) as opened:
        assert opened.url == f"http://{announced}:{opened.listener.getsockname()[1]}"
    assert (asked, "--tls" in caplog.text) == ([listened], is_exposed)


def test_only_interfaces_that_others_can_reach_count_and_real_ones_come_first(asked):
    assert door.network_addresses() == ["192.0.2.5", "192.0.2.17"]


@pytest.mark.parametrize(("names", "announced"), [((), "192.0.2.5"), (("Gate.Example",), "gate.example")])
def test_the_certificate_covers_what_is_announced(asked, tmp_path, caplog, names, announced):
    with open_door(Listening("0.0.0.0", 0, names, tls=True), tmp_path) as opened:
        assert opened.url.startswith(f"https://{announced}:")
    assert {announced, "localhost", "127.0.0.1"} <= names_in(opened.certificate)
    assert caplog.text == ""


def test_a_certificate_is_private_and_kept_until_it_lacks_a_name_or_nears_its_end(tmp_path, monkeypatch):
    first = tls.own(tmp_path, ["localhost", "192.0.2.5", "büro"])
    assert stat.S_IMODE(first.file.stat().st_mode) == 0o600
    der = ssl.PEM_cert_to_DER_cert(first.file.read_text().partition("-----BEGIN PRIVATE")[0])
    assert first.fingerprint == hashlib.sha256(der).digest().hex(":").upper()
    assert tls.own(tmp_path, ["LOCALHOST"]) == first
    monkeypatch.setattr(tls, "LIFE", tls.RENEWED_WITHIN - timedelta(days=1))
    moved = tls.own(tmp_path, ["192.0.2.6"])
    assert names_in(moved) == {"192.0.2.6"}
    assert tls.own(tmp_path, ["192.0.2.6"]) != moved


def test_a_damaged_certificate_is_replaced_aloud(tmp_path, caplog):
    (tmp_path / tls.FILE_NAME).write_text("half a certif")
    assert names_in(tls.own(tmp_path, ["localhost"])) == {"localhost"}
    assert "new certificate" in caplog.text


def test_the_owner_s_certificate_is_taken_only_with_its_own_key(tmp_path):
    for name in ("mine", "other"):
        made = tls.own(tmp_path, [name]).file.read_text()
        cut = made.index("-----BEGIN PRIVATE")
        (tmp_path / f"{name}.crt").write_text(made[:cut])
        (tmp_path / f"{name}.key").write_text(made[cut:])
    file = tmp_path / "mine.crt"
    with open_door(
        Listening("127.0.0.1", 0, certificate=file, key=tmp_path / "mine.key"), tmp_path
    ) as opened:
        assert (opened.url[:6], names_in(opened.certificate)) == ("https:", {"mine"})
    for key, cause in (
        (None, "own key"),
        (tmp_path / "other.key", "own key"),
        (tmp_path / "x", "cannot read"),
    ):
        with pytest.raises(CommandError, match=cause):
            tls.given(file, key)
