"""The webhook's own certificates, and the steps by which one replaces another.

A new authority is trusted before its certificate is served, and the old one stays trusted until every
replica has long stopped serving its certificate. An authority signs once and its key is thrown away.
"""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

LIFETIME = timedelta(days=365)
RENEW_BEFORE = LIFETIME / 3
# Long enough for every API server to have seen a new caBundle.
TRUST_FIRST = timedelta(seconds=15)
KEEP_TRUSTING = timedelta(hours=1)

_CLOCK_SKEW = timedelta(hours=1)
_FORMAT = b"1"
_SERVING_KEYS = ("ca.crt", "tls.crt", "tls.key")
_UPCOMING_KEYS = ("next-ca.crt", "next-tls.crt", "next-tls.key")
_RETIRED_KEY = "previous-ca.crt"


class KeyPair(NamedTuple):
    """A serving certificate with its authority and its key, all in PEM."""

    authority: bytes
    certificate: bytes
    key: bytes


@dataclass(frozen=True, repr=False)
class Keyring:
    serving: KeyPair
    upcoming: KeyPair | None = None
    retired_authority: bytes | None = None

    @property
    def ca_bundle(self) -> str:
        upcoming = self.upcoming.authority if self.upcoming else None
        # The bundle is sorted, so that it does not change when the upcoming certificate starts to be served.
        trusted = sorted(filter(None, (self.serving.authority, upcoming, self.retired_authority)))
        return base64.b64encode(b"".join(trusted)).decode()


def next_keyring(
    keyring: Keyring, host: str, now: datetime, trusted_for: timedelta, *, renew: bool
) -> Keyring:
    """The keyring after its next step, if one is due. Its bundle has been published for `trusted_for`."""
    if keyring.upcoming:
        if trusted_for < TRUST_FIRST:
            return keyring
        return Keyring(keyring.upcoming, retired_authority=keyring.serving.authority)
    if renew or _needs_renewal(keyring.serving, host, now):
        return replace(keyring, upcoming=issue(host, now))
    return keyring if trusted_for < KEEP_TRUSTING else replace(keyring, retired_authority=None)


def _needs_renewal(pair: KeyPair, host: str, now: datetime) -> bool:
    certificate = x509.load_pem_x509_certificate(pair.certificate)
    hosts = [
        name
        for extension in certificate.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value.get_values_for_type(x509.DNSName)
    ]
    return host not in hosts or certificate.not_valid_after_utc - now < RENEW_BEFORE


def issue(host: str, now: datetime) -> KeyPair:
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    # Two authorities share the bundle at times, so each has a name of its own.
    suffix = f"{x509.random_serial_number() % 2**64:016x}"
    issuer = x509.Name.from_rfc4514_string(f"CN=rlplacement webhook authority {suffix}")
    common = (
        x509.CertificateBuilder()
        .issuer_name(issuer)
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + LIFETIME)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()), False)
    )
    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
    authority = (
        common.subject_name(issuer)
        .serial_number(x509.random_serial_number())
        .public_key(authority_key.public_key())
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_certificates, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(authority_key.public_key()), critical=False)
    )
    certificate = (
        common.subject_name(x509.Name.from_rfc4514_string("CN=rlplacement webhook"))
        .serial_number(x509.random_serial_number())
        .public_key(key.public_key())
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    pem = serialization.Encoding.PEM
    return KeyPair(
        authority.sign(authority_key, hashes.SHA256()).public_bytes(pem),
        certificate.sign(authority_key, hashes.SHA256()).public_bytes(pem),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


def secret_data(keyring: Keyring) -> dict[str, str]:
    data = {"format": _FORMAT, **dict(zip(_SERVING_KEYS, keyring.serving, strict=True))}
    if keyring.upcoming:
        data |= zip(_UPCOMING_KEYS, keyring.upcoming, strict=True)
    if keyring.retired_authority:
        data[_RETIRED_KEY] = keyring.retired_authority
    return {key: base64.b64encode(value).decode() for key, value in data.items()}


def keyring_in(secret_data: Mapping[str, str]) -> Keyring | None:
    """None if the Secret is empty or damaged."""
    data = {key: base64.b64decode(value) for key, value in secret_data.items()}
    serving, upcoming = (
        _valid_or_none(KeyPair(*(data.get(key, b"") for key in keys)))
        for keys in (_SERVING_KEYS, _UPCOMING_KEYS)
    )
    return Keyring(serving, upcoming, data.get(_RETIRED_KEY)) if serving else None


def _valid_or_none(pair: KeyPair) -> KeyPair | None:
    try:
        certificate = x509.load_pem_x509_certificate(pair.certificate)
        certificate.verify_directly_issued_by(x509.load_pem_x509_certificate(pair.authority))
        key = serialization.load_pem_private_key(pair.key, password=None)
    except (ValueError, TypeError, InvalidSignature):
        return None
    return pair if key.public_key() == certificate.public_key() else None
