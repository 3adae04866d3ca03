"""The certificate that `--tls` makes, checked by OpenSSL's client. Handshakes are made in memory."""

import hashlib
import ssl
import stat
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from gatepost.server import tls

NAMES = ["192.168.1.20", "gate.example.net", "camera", "camera.local"]


def handshake(file, trusted_pem, name):
    """Raises unless a strict client that trusts only `trusted_pem` accepts `file` for `name`."""
    server_side = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_side.load_cert_chain(file)
    client_side = ssl.create_default_context(cadata=trusted_pem.decode())
    client_side.verify_flags |= ssl.VERIFY_X509_STRICT
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = client_side.wrap_bio(down, up, server_hostname=name)
    for side in (client, server_side.wrap_bio(up, down, server_side=True)):
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
    client.do_handshake()
    return client.getpeercert(binary_form=True)


def test_a_client_that_trusts_the_ca_accepts_each_name(tmp_path):
    made = tls.ensure_certificate(tmp_path, NAMES, ["localhost", "127.0.0.1", "büro", "Ada's Mac.local"])
    for name in (*NAMES, "localhost", "127.0.0.1"):
        served = handshake(made.file, made.ca_pem, name)
        assert made.fingerprint == hashlib.sha256(served).digest().hex(":").upper()
    assert stat.S_IMODE(made.file.stat().st_mode) == 0o600
    assert b"PRIVATE" not in made.ca_pem


def test_the_certificates_meet_apples_rules(tmp_path):
    server, ca = x509.load_pem_x509_certificates(tls.ensure_certificate(tmp_path, NAMES).file.read_bytes())
    assert server.not_valid_after_utc - server.not_valid_before_utc <= timedelta(days=825)
    usage = server.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
    assert list(usage) == [ExtendedKeyUsageOID.SERVER_AUTH]
    assert {each.signature_hash_algorithm.name for each in (server, ca)} == {"sha256"}
    assert ca.subject.rfc4514_string().startswith("CN=Gatepost CA")
    assert ca.extensions.get_extension_for_class(x509.BasicConstraints).value == x509.BasicConstraints(
        True, 0
    )


@pytest.mark.parametrize("names", [NAMES, ["192.168.1.20"], ["gate.example.net"]])
@pytest.mark.parametrize(
    "other",
    [
        "bank.example",
        "example.net",
        "a.gate.example.net",
        "shop.camera",
        "192.168.2.20",
        "203.0.113.9",
        "fd00::1",
    ],
)
def test_the_ca_cannot_sign_for_another_name(tmp_path, names, other):
    made = tls.ensure_certificate(tmp_path, names)
    _, ca = tls._load(made.file)
    (tmp_path / "other.pem").write_bytes(tls._issue(ca, tls._general_names([other])).as_pem())
    with pytest.raises(ssl.SSLCertVerificationError, match="subtree violation"):
        handshake(tmp_path / "other.pem", made.ca_pem, other)


def test_devices_need_nothing_new_after_a_renewal_a_new_lease_or_a_new_host_name(
    tmp_path, monkeypatch, caplog
):
    with monkeypatch.context() as patch:
        patch.setattr(tls, "LIFETIME", tls.RENEW_BEFORE_EXPIRY - timedelta(days=1))
        first = tls.ensure_certificate(tmp_path, ["192.168.1.20"], ["mac.local"])
    renewed = tls.ensure_certificate(tmp_path, ["192.168.1.20"], ["mac.local"])
    assert renewed.fingerprint != first.fingerprint
    assert tls.ensure_certificate(tmp_path, ["192.168.1.20"], ["MAC.local", "mac.lan"]) == renewed
    moved = tls.ensure_certificate(tmp_path, ["192.168.1.77"], ["mac.local", "mac.lan"])
    for name in ("192.168.1.77", "mac.local"):
        handshake(moved.file, first.ca_pem, name)
    assert caplog.text == ""


def test_another_network_gets_a_new_ca_and_the_log_says_what_to_do(tmp_path, caplog):
    first, moved = (tls.ensure_certificate(tmp_path, [address]) for address in ("192.168.1.20", "10.0.0.5"))
    assert moved.ca_fingerprint != first.ca_fingerprint
    handshake(moved.file, moved.ca_pem, "10.0.0.5")
    assert "/certificate" in caplog.text


def test_an_earlier_self_signed_certificate_is_kept_until_it_has_to_change(tmp_path, caplog):
    key, now, subject = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC), tls._subject("Gatepost")
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), 1, now, now + timedelta(days=800))
        .add_extension(x509.SubjectAlternativeName(tls._general_names(NAMES)), critical=False)
        .sign(key, hashes.SHA256())
    )
    (tmp_path / tls.FILE_NAME).write_bytes(before := tls._KeyPair(certificate, key).as_pem())
    kept = tls.ensure_certificate(tmp_path, NAMES, ["new-name.lan"])
    assert (kept.file.read_bytes(), kept.ca_pem, "delete that file" in caplog.text) == (before, None, True)
    upgraded = tls.ensure_certificate(tmp_path, ["192.168.1.21"])
    handshake(upgraded.file, upgraded.ca_pem, "192.168.1.21")


@pytest.mark.parametrize("kept_share", [0.1, 0.95])
def test_a_damaged_file_is_replaced_with_a_warning(tmp_path, caplog, kept_share):
    whole = tls.ensure_certificate(tmp_path, NAMES).file.read_bytes()
    (tmp_path / tls.FILE_NAME).write_bytes(whole[: int(kept_share * len(whole))])
    made = tls.ensure_certificate(tmp_path, NAMES)
    handshake(made.file, made.ca_pem, NAMES[0])
    assert "new certificate" in caplog.text
