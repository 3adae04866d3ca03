"""Answers Basic and Digest challenges (RFC 7616) for RTSP, which HTTP libraries cannot do."""

import base64
import hashlib
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass

# Strongest first.
_HASHES = {"SHA-512-256": "sha512_256", "SHA-256": "sha256", "MD5": "md5"}
_PART = re.compile(r'([\w-]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*)))?')


@dataclass(frozen=True, slots=True)
class Challenge:
    scheme: str
    parameters: dict[str, str]

    @property
    def algorithm(self) -> str:
        """The name of a digest's hash, without any "-sess"."""
        name = self.parameters.get("algorithm", "MD5").upper().removesuffix("-SESS")
        return re.sub(r"^SHA(?=\d)", "SHA-", name)

    @property
    def is_supported(self) -> bool:
        qops = re.findall(r"[\w-]+", self.parameters.get("qop", "").lower()) or ["auth"]
        is_known = _HASHES.get(self.algorithm) in hashlib.algorithms_available and "auth" in qops
        return self.scheme == "basic" or (self.scheme == "digest" and is_known)


def parse_challenges(headers: Iterable[str]) -> list[Challenge]:
    """Reads `WWW-Authenticate` values, each of which may hold several challenges."""
    challenges: list[Challenge] = []
    for header in headers:
        for part in _PART.finditer(header):
            name, quoted, plain = part[1].lower(), part[2], part[3]
            if quoted is None and plain is None:
                challenges.append(Challenge(name, {}))
            elif challenges:
                challenges[-1].parameters[name] = plain if quoted is None else re.sub(r"\\(.)", r"\1", quoted)
    return challenges


def choose_challenge(challenges: list[Challenge]) -> Challenge | None:
    """The strongest that can be answered. Basic reveals the password, so never where Digest is offered."""
    digests = [each for each in challenges if each.scheme == "digest"]
    usable = [each for each in digests or challenges if each.is_supported]
    return min(usable, key=lambda each: list(_HASHES).index(each.algorithm) if digests else 0, default=None)


class Authorizer:
    """Makes the `Authorization` value of each request that follows one challenge."""

    def __init__(self, challenge: Challenge, user: str, password: str) -> None:
        self._challenge, self._user, self._password = challenge, user, password
        self._count = 0
        self._cnonce = secrets.token_hex(8)

    def header(self, method: str, uri: str) -> str:
        if self._challenge.scheme == "basic":
            return "Basic " + base64.b64encode(f"{self._user}:{self._password}".encode()).decode()
        given = self._challenge.parameters
        realm, nonce = given.get("realm", ""), given.get("nonce", "")
        secret = self._hash(self._user, realm, self._password)
        quoted = {"username": self._user, "realm": realm, "nonce": nonce, "uri": uri}
        plain = {"algorithm": given["algorithm"]} if "algorithm" in given else {}
        if given.get("algorithm", "").lower().endswith("-sess"):
            secret, quoted["cnonce"] = self._hash(secret, nonce, self._cnonce), self._cnonce
        counted: tuple[str, ...] = ()
        if given.get("qop"):
            self._count += 1
            plain |= {"qop": "auth", "nc": f"{self._count:08x}"}
            counted, quoted["cnonce"] = (plain["nc"], self._cnonce, "auth"), self._cnonce
        quoted["response"] = self._hash(secret, nonce, *counted, self._hash(method, uri))
        if "opaque" in given:
            quoted["opaque"] = given["opaque"]
        fields = {name: '"' + re.sub(r'(["\\])', r"\\\1", value) + '"' for name, value in quoted.items()}
        return "Digest " + ", ".join(f"{name}={value}" for name, value in (fields | plain).items())

    def _hash(self, *parts: str) -> str:
        text = ":".join(parts).encode(errors="surrogateescape")
        return hashlib.new(_HASHES[self._challenge.algorithm], text).hexdigest()
