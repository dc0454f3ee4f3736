"""One file with a key and its own certificate. Each end of a connection proves that it has it."""

import os
import ssl
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed.security import Security

from colibri_py.errors import InputError

# For ever, so that no machine's clock matters. Credentials are revoked by making new ones.
_VALID = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)


def make_credentials(path: Path) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "colibri cluster")])
    certificate = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), *_VALID
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise InputError(f"{path} exists: remove it first to replace the credentials") from None
    with os.fdopen(descriptor, "wb") as file:
        file.write(secret + certificate.public_bytes(pem))


def security_from(path: Path) -> Security:
    if not path.is_file():
        raise InputError(
            f"there are no credentials at {path}: make them with `colibri cluster credentials` "
            "on one machine, and copy that file to the others"
        )
    if path.stat().st_mode & 0o077:
        raise InputError(f"other users can open {path}, and so run code here: `chmod 600` it")
    certificates = {f"tls_{role}_cert": str(path) for role in ("client", "scheduler", "worker")}
    security = Security(require_encryption=True, tls_ca_file=str(path), **certificates)
    try:
        security.get_connection_args("client")
    except ssl.SSLError:
        raise InputError(f"{path} does not hold the credentials of a cluster") from None
    return security
