"""The dashboard's certificate: the owner's own, or one that is made for this machine."""

import ipaddress
import logging
import os
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from gatepost.errors import FAILED, CommandError

FILE_NAME = "tls.pem"
LIFE = timedelta(days=820)
"""Apple's systems refuse a certificate that lasts longer than 825."""
RENEWED_WITHIN = timedelta(days=90)

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Certificate:
    file: Path
    key_file: Path | None
    """None if the key is in the same file."""
    fingerprint: str


def given(file: Path, key_file: Path | None) -> Certificate:
    try:
        # With no password at all, OpenSSL would wait at the terminal for one.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(file, key_file, password="")
        digest = _read(file).fingerprint(hashes.SHA256())
    except (ssl.SSLError, ValueError) as error:
        raise CommandError(f"{file} needs a PEM certificate and its own key, with no password") from error
    except OSError as error:
        raise CommandError(
            f"cannot read {file}{f' or {key_file}' if key_file else ''}: {error.strerror}"
        ) from error
    return Certificate(file, key_file, digest.hex(":").upper())


def own(data: Path, names: Sequence[str]) -> Certificate:
    """It is kept while it lasts and covers `names`, since each new one must be accepted on each phone."""
    file = data / FILE_NAME
    wanted = [name for name in map(_general_name, dict.fromkeys(names)) if name]
    if not _will_do(file, wanted):
        draft = file.with_suffix(".new")
        try:
            with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as written:
                written.write(_make(wanted))
            draft.replace(file)
        except OSError as error:
            raise CommandError(f"cannot write {file}: {error.strerror}", FAILED) from error
    return given(file, None)


def _will_do(file: Path, wanted: Sequence[x509.GeneralName]) -> bool:
    if not file.exists():
        return False
    try:
        certificate = _read(given(file, None).file)
        covered = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (CommandError, x509.ExtensionNotFound) as error:
        log.warning("Making a new certificate: %s", error)
        return False
    return (
        set(wanted) <= set(covered) and certificate.not_valid_after_utc > datetime.now(UTC) + RENEWED_WITHIN
    )


def _read(file: Path) -> x509.Certificate:
    return x509.load_pem_x509_certificate(file.read_bytes())


def _general_name(name: str) -> x509.GeneralName | None:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name.lower()) if name.isascii() else None


def _make(names: Sequence[x509.GeneralName]) -> bytes:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Gatepost")])
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + LIFE)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem) + secret
