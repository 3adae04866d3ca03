"""Where the dashboard listens, and its certificate. Whatever is asked for, only loopback is bound."""

import socket
from types import SimpleNamespace

import pytest
from cryptography import x509

from gatepost.errors import CommandError
from gatepost.server import listener, tls
from gatepost.server.listener import BindOptions, open_listener

INTERFACES = {
    "lo": "127.0.0.1",
    "docker0": "192.0.2.17",
    "unplugged": "192.0.2.9",
    "usb0": "169.254.1.1",
    "eth0": "192.0.2.5",
}


@pytest.fixture
def bound_hosts(monkeypatch):
    """The addresses that the code tried to bind."""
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
    bound_hosts, tmp_path, caplog, host, listened, announced, is_exposed
):
    with open_listener(BindOptions(host, 0), tmp_path) as bound:
        assert bound.url == f"http://{announced}:{bound.sock.getsockname()[1]}"
    assert (bound_hosts, "--tls" in caplog.text) == ([listened], is_exposed)


def test_only_interfaces_that_others_can_reach_count_and_real_ones_come_first(bound_hosts):
    assert listener.network_addresses() == ["192.0.2.5", "192.0.2.17"]


@pytest.mark.parametrize(("names", "announced"), [((), "192.0.2.5"), (("Gate.Example",), "gate.example")])
def test_the_certificate_covers_what_is_announced(bound_hosts, tmp_path, caplog, names, announced):
    with open_listener(BindOptions("0.0.0.0", 0, names, tls=True), tmp_path) as bound:
        assert bound.url.startswith(f"https://{announced}:")
    assert {announced, "localhost", "127.0.0.1"} <= names_in(bound.certificate)
    assert caplog.text == ""


def test_the_owners_certificate_is_taken_only_with_its_own_key(tmp_path):
    for name in ("mine", "other"):
        made = tls.ensure_certificate(tmp_path, [name]).file.read_text()
        cut = made.index("-----BEGIN PRIVATE")
        (tmp_path / f"{name}.crt").write_text(made[:cut])
        (tmp_path / f"{name}.key").write_text(made[cut:])
    file = tmp_path / "mine.crt"
    with open_listener(
        BindOptions("127.0.0.1", 0, certificate=file, key=tmp_path / "mine.key"), tmp_path
    ) as bound:
        assert (bound.url[:6], names_in(bound.certificate)) == ("https:", {"mine"})
    for key, cause in (
        (None, "own key"),
        (tmp_path / "other.key", "own key"),
        (tmp_path / "x", "cannot read"),
    ):
        with pytest.raises(CommandError, match=cause):
            tls.load_certificate(file, key)
