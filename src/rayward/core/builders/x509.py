"""Keys and X.509 certificates, as PEM. Import it only on use: few operators need `cryptography` in memory."""

import hashlib
import ipaddress
from collections.abc import Sequence

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from rayward.api.meta import to_timestamp

_CLOCK_SKEW_SECONDS = 3600
_USAGES = (
    "digital_signature",
    "content_commitment",
    "key_encipherment",
    "data_encipherment",
    "key_agreement",
    "key_cert_sign",
    "crl_sign",
    "encipher_only",
    "decipher_only",
)


def derive_private_key(seed: bytes) -> bytes:
    """Derive a PEM-encoded P-256 key from `seed`, which is 32 secret bytes."""
    curve = ec.SECP256R1()
    key = ec.derive_private_key(int.from_bytes(seed) % (curve.group_order - 1) + 1, curve)
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


class CertificateAuthority:
    """Signs certificates that are valid from `now` until `until`."""

    def __init__(self, name: str, key: bytes, now: float, until: float) -> None:
        self._name, self._key = _build_name(name), _load_private_key(key)
        self._now, self._until = now, until

    def issue_root_certificate(self) -> bytes:
        """Issue the self-signed CA certificate. Certificates signed with the same name and key remain valid."""
        builder = self._create_builder(self._name, self._key, "key_cert_sign")
        return self._sign_certificate(
            builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        )

    def issue_certificate(self, name: str, key: bytes, hosts: Sequence[str], organization: str = "") -> bytes:
        """Issue a client and server certificate for `hosts`, which are DNS names and IP addresses."""
        extended_key_usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
        builder = (
            self._create_builder(_build_name(name, organization), _load_private_key(key), "digital_signature", *hosts)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName(map(_build_general_name, hosts)), critical=False)
            .add_extension(extended_key_usage, critical=False)
        )
        return self._sign_certificate(builder)

    def _create_builder(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, usage: str, *hosts: str
    ) -> x509.CertificateBuilder:
        public = key.public_key()
        key_id = x509.SubjectKeyIdentifier.from_public_key(public)
        serial = hashlib.sha256(repr((key_id.digest, hosts, self._now)).encode()).digest()[:16]
        return (
            x509.CertificateBuilder(
                issuer_name=self._name, subject_name=subject, public_key=public, serial_number=int.from_bytes(serial)
            )
            .not_valid_before(to_timestamp(self._now - _CLOCK_SKEW_SECONDS))
            .not_valid_after(to_timestamp(self._until))
            .add_extension(x509.KeyUsage(**{usage_name: usage_name == usage for usage_name in _USAGES}), critical=True)
            .add_extension(key_id, critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
        )

    def _sign_certificate(self, builder: x509.CertificateBuilder) -> bytes:
        signed = builder.sign(self._key, hashes.SHA256(), ecdsa_deterministic=True)
        return signed.public_bytes(serialization.Encoding.PEM)


def _load_private_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem, password=None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("tls.key is not an elliptic-curve key; delete its Secret to generate a new key")
    return key


def _build_name(common_name: str, organization: str = "") -> x509.Name:
    organizations = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, organization)] if organization else []
    return x509.Name([*organizations, x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _build_general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
