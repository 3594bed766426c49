"""The credentials of a federation: the server's certificate and token, and the sites' keys."""

import re
import secrets
import tomllib
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import Literal, Self

import tomli_w
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_ssh_private_key,
)
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from fl_crypt.runtimes import LOOPBACK
from fl_crypt.system import files
from fl_crypt.system.errors import InputError

# The files in a SuperLink's directory.
CERTIFICATE_FILE = "server.crt"
CERTIFICATE_KEY_FILE = "server.key"
TOKEN_FILE = "token"

_CERTIFICATE_LIFETIME = timedelta(days=3650)
_MAX_CLOCK_SKEW = timedelta(hours=1)
_TOKEN_BYTES = 32
_TOKEN_PATTERN = re.compile(rb"[0-9a-f]{64}")


class SiteCredentials(BaseModel):
    """The content of an invitation file, with which one site joins one server.

    It contains no part of the site policy, which only the site's operator sets.

    Attributes:
        address: The server's HOST:PORT.
        client: The site's client ID.
        certificate: The server's TLS certificate, in PEM format.
        key: The site's private key, in OpenSSH format.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    format: Literal[1] = 1
    address: str
    client: NonNegativeInt
    certificate: str
    key: str = Field(repr=False)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read and validate an invitation file.

        Raises:
            InputError: If the file is unreadable or invalid. The error never quotes its content.
        """
        try:
            site_credentials = cls.model_validate(tomllib.loads(path.read_text(encoding="utf-8")))
            x509.load_pem_x509_certificate(site_credentials.certificate.encode())
            site_credentials.load_private_key()
        except OSError as error:
            raise InputError(f"cannot read the invitation {path}: {error.strerror}") from None
        except (ValueError, TypeError):
            raise InputError(
                f"{path} is not an invitation from this version of `fl-crypt server`; remove the"
                " server's copy and restart the server to generate a new one"
            ) from None
        return site_credentials

    def write(self, path: Path) -> None:
        """Write an invitation file that only its owner can read."""
        text = tomli_w.dumps(self.model_dump(), multiline_strings=True)
        files.write_bytes(path, text.encode(), private=True)

    def load_private_key(self) -> ec.EllipticCurvePrivateKey:
        """Return the key with which the site signs its requests."""
        key = load_ssh_private_key(self.key.encode(), password=None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise TypeError(f"key must be an elliptic-curve key, not a {type(key).__name__}")
        return key


def write_certificate(directory: Path, host: str = LOOPBACK) -> Path:
    """Write a self-signed certificate and its private key, and return the certificate's path.

    Args:
        directory: The SuperLink's directory.
        host: The DNS name or IP address to certify, in addition to loopback.
    """
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "fl-crypt")])
    alternative_names = x509.SubjectAlternativeName(map(_to_general_name, {host, LOOPBACK}))
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - _MAX_CLOCK_SKEW)
        .not_valid_after(now + _CERTIFICATE_LIFETIME)
        .add_extension(alternative_names, critical=False)
        .sign(key, hashes.SHA256())
    )
    key_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    files.write_bytes(directory / CERTIFICATE_KEY_FILE, key_pem, private=True)
    certificate_path = directory / CERTIFICATE_FILE
    files.write_bytes(certificate_path, certificate.public_bytes(Encoding.PEM))
    return certificate_path


def is_certificate_for(path: Path, host: str) -> bool:
    """Return whether `path` is a certificate that lists `host` among its alternative names."""
    try:
        extensions = x509.load_pem_x509_certificate(path.read_bytes()).extensions
        alternative_names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (ValueError, x509.ExtensionNotFound):
        return False
    return _to_general_name(host) in alternative_names


def build_tls_arguments(directory: Path) -> list[str]:
    """Return the arguments that make a SuperLink use the certificate in `directory`."""
    certificate_path = str(directory / CERTIFICATE_FILE)
    return [
        *("--ssl-ca-certfile", certificate_path),
        *("--ssl-certfile", certificate_path),
        *("--ssl-keyfile", str(directory / CERTIFICATE_KEY_FILE)),
    ]


def write_token(directory: Path) -> str:
    """Generate a token for submitting runs, write it to `directory`, and return it."""
    token = secrets.token_hex(_TOKEN_BYTES)
    files.write_bytes(directory / TOKEN_FILE, f"{token}\n".encode(), private=True)
    return token


def read_token(path: Path) -> str:
    """Return the token in `path`.

    Raises:
        InputError: If `path` is missing or contains anything else. The error never quotes the
            content, which may be another secret.
    """
    token = path.read_bytes().strip() if path.is_file() else b""
    if not _TOKEN_PATTERN.fullmatch(token):
        raise InputError(f"{path} is not the file `{TOKEN_FILE}` that `fl-crypt server` wrote")
    return token.decode()


def generate_node_key() -> ec.EllipticCurvePrivateKey:
    """Generate a key with which a SuperNode can sign its requests."""
    return ec.generate_private_key(ec.SECP384R1())


def serialize_node_key(key: ec.EllipticCurvePrivateKey) -> bytes:
    """Return a SuperNode's private key in the OpenSSH format, which Flower reads."""
    return key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())


def write_node_key(directory: Path) -> tuple[Path, Path]:
    """Generate a SuperNode's key pair, and return the paths of its private and its public key."""
    key = generate_node_key()
    private_path = directory / "node.key"
    files.write_bytes(private_path, serialize_node_key(key), private=True)
    public_path = directory / "node.pub"
    public_bytes = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    files.write_bytes(public_path, public_bytes)
    return private_path, public_path


def _to_general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)
