"""The dashboard's certificate: the owner's own, or one from a certificate authority made for this machine.

iOS offers its trust switch only for a certificate authority (CA), and not for a self-signed server
certificate. Name constraints limit this CA to the machine's names and its local subnet, so a phone that
trusts it does not trust it for any other site.
"""

import ipaddress
import logging
import re
import secrets
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from common.files import write_private
from gatepost.errors import FAILED, CommandError

FILE_NAME = "tls.pem"
"""The server's certificate and key, and then the CA's. In one file they are always replaced together."""
LIFETIME = timedelta(days=820)
"""Apple's systems refuse a server certificate that lasts longer than 825."""
CA_LIFETIME = timedelta(days=20 * 365)
RENEW_BEFORE_EXPIRY = timedelta(days=90)
SUBNET_PREFIX = 24
"""The CA covers this much around a private IPv4 address, so that a new DHCP lease needs no new CA."""

_PEM = serialization.Encoding.PEM
_SERVERS_ONLY = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])

log = logging.getLogger(__name__)

Name = x509.DNSName | x509.IPAddress


@dataclass(frozen=True, slots=True)
class ServerCertificate:
    file: Path
    key_file: Path | None
    """None if the key is in the same file."""
    fingerprint: str
    ca_pem: bytes | None = None
    """The certificate of Gatepost's own CA, without its key, if that CA signed this one."""
    ca_fingerprint: str | None = None


@dataclass(frozen=True, slots=True)
class _KeyPair:
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    def as_pem(self) -> bytes:
        key = self.key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        return self.certificate.public_bytes(_PEM) + key


def load_certificate(file: Path, key_file: Path | None) -> ServerCertificate:
    try:
        # With no password at all, OpenSSL would wait at the terminal for one.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(file, key_file, password="")
        fingerprint = _fingerprint(x509.load_pem_x509_certificate(file.read_bytes()))
    except (ssl.SSLError, ValueError) as error:
        raise CommandError(f"{file} needs a PEM certificate and its own key, with no password") from error
    except OSError as error:
        raise CommandError(
            f"cannot read {file}{f' or {key_file}' if key_file else ''}: {error.strerror}"
        ) from error
    return ServerCertificate(file, key_file, fingerprint)


def ensure_certificate(
    data: Path, names: Sequence[str], optional_names: Sequence[str] = ()
) -> ServerCertificate:
    """Returns a certificate for `names`, and makes or renews it if necessary.

    The CA is kept while it may sign for `names`, since a new one has to be installed on each device.
    `optional_names` are covered if the CA allows: a Mac's host name can change with its network.
    """
    file, required = data / FILE_NAME, _general_names(names)
    wanted = _general_names([*names, *optional_names])
    server, ca = _load(file)
    if server and ca is None and _is_current(server, required):
        log.warning(
            "%s is a self-signed certificate, which an iPhone cannot be set to trust. It is kept, since your "
            "devices have accepted it. For one that can be trusted, delete that file and start again.",
            file,
        )
        return ServerCertificate(file, None, _fingerprint(server))
    if ca is None or not _can_sign(ca.certificate, required):
        if server:
            log.warning(
                "Making a new certificate, because the old one is expiring or is for another address. "
                "Each device has to trust the new one: open /certificate on it."
            )
        server, ca = None, _make_ca(wanted)
    covered = [name for name in wanted if _can_sign(ca.certificate, [name])]
    if server is None or not _is_current(server, covered):
        issued = _issue(ca, covered)
        try:
            write_private(file, issued.as_pem() + ca.as_pem())
        except OSError as error:
            raise CommandError(f"cannot write {file}: {error.strerror}", FAILED) from error
        server = issued.certificate
    return ServerCertificate(
        file, None, _fingerprint(server), ca.certificate.public_bytes(_PEM), _fingerprint(ca.certificate)
    )


def _load(file: Path) -> tuple[x509.Certificate | None, _KeyPair | None]:
    """Reads the server's certificate and the CA. A file from before there was a CA holds only the first."""
    if not file.exists():
        return None, None
    try:
        load_certificate(file, None)
        text = file.read_bytes()
        server, *issuers = x509.load_pem_x509_certificates(text)
        server.extensions.get_extension_for_class(x509.SubjectAlternativeName)
        if not issuers:
            return server, None
        issuers[0].extensions.get_extension_for_class(x509.NameConstraints)
        key = serialization.load_pem_private_key(text[text.rindex(b"-----BEGIN PRIVATE KEY") :], None)
        if not isinstance(key, ec.EllipticCurvePrivateKey) or key.public_key() != issuers[0].public_key():
            raise ValueError(f"{file} lacks the key of its certificate authority")
    except (CommandError, ValueError, x509.ExtensionNotFound) as error:
        log.warning("Making a new certificate: %s", error)
        return None, None
    return server, _KeyPair(issuers[0], key)


def _is_current(server: x509.Certificate, names: Sequence[Name]) -> bool:
    covered = server.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return set(names) <= set(covered) and server.not_valid_after_utc > datetime.now(UTC) + RENEW_BEFORE_EXPIRY


def _can_sign(ca: x509.Certificate, names: Sequence[Name]) -> bool:
    permitted = ca.extensions.get_extension_for_class(x509.NameConstraints).value.permitted_subtrees or ()
    is_permitted = all(_subtree(name) in permitted for name in names)
    return is_permitted and ca.not_valid_after_utc > datetime.now(UTC) + LIFETIME


def _subtree(name: Name) -> Name:
    if isinstance(name, x509.DNSName):
        return name
    network = ipaddress.ip_network(name.value)
    is_on_lan = network.version == 4 and network.is_private and not network.is_loopback
    return x509.IPAddress(network.supernet(new_prefix=SUBNET_PREFIX) if is_on_lan else network)


def _name_constraints(names: Sequence[Name]) -> x509.NameConstraints:
    # A kind of name that is not listed is unrestricted, so both kinds are always listed.
    permitted = list(dict.fromkeys(map(_subtree, [*names, *_general_names(["localhost", "127.0.0.1"])])))
    hosts = [name.value for name in permitted if isinstance(name, x509.DNSName)]
    # Permitting a name permits all below it, and a host named "dev" or "camera" is also a top-level domain.
    below = [f".{host}" for host in hosts if not any(other.endswith(f".{host}") for other in hosts)]
    return x509.NameConstraints(permitted, [x509.DNSName(suffix) for suffix in below])


def _make_ca(names: Sequence[Name]) -> _KeyPair:
    key = ec.generate_private_key(ec.SECP256R1())
    # iOS lists a CA under its common name. The suffix distinguishes it from an earlier one on the same phone.
    subject = _subject(f"Gatepost CA {secrets.token_hex(3)}")
    certificate = (
        _start_certificate(subject, subject, key, CA_LIFETIME, is_ca=True)
        .add_extension(_name_constraints(names), critical=True)
        .sign(key, hashes.SHA256())
    )
    return _KeyPair(certificate, key)


def _issue(ca: _KeyPair, names: Sequence[Name]) -> _KeyPair:
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = (
        _start_certificate(ca.certificate.subject, _subject("Gatepost server"), key, LIFETIME, is_ca=False)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca.key.public_key()), critical=False
        )
        .sign(ca.key, hashes.SHA256())
    )
    return _KeyPair(certificate, key)


def _start_certificate(
    issuer: x509.Name, subject: x509.Name, key: ec.EllipticCurvePrivateKey, life: timedelta, *, is_ca: bool
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=not is_ca,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + life)
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(_SERVERS_ONLY, critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _subject(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _fingerprint(certificate: x509.Certificate) -> str:
    return certificate.fingerprint(hashes.SHA256()).hex(":").upper()


def _general_names(names: Sequence[str]) -> list[Name]:
    """Parses names and addresses. An invalid name is dropped, or clients would refuse the certificate."""
    found: list[Name] = []
    for name in dict.fromkeys(map(str.lower, names)):
        try:
            found.append(x509.IPAddress(ipaddress.ip_address(name)))
        except ValueError:
            if re.fullmatch(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*", name):
                found.append(x509.DNSName(name))
    return found
