import datetime
import functools
import ipaddress
import json
from pathlib import Path

import pytest
from bridge import Bridged, python
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from harness import Folder


@pytest.fixture
def folder(tmp_path):
    with Bridged(tmp_path) as folder:
        yield folder


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A self-signed certificate for loopback, with its key beside it."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=loopback"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now - day, now + day)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    signed = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
    path, pem = tmp_path_factory.mktemp("tls") / "loopback.pem", serialization.Encoding.PEM
    path.write_bytes(signed.public_bytes(pem))
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.with_suffix(".key").write_bytes(secret)
    return path


@pytest.fixture(scope="session")
def url(tmp_path_factory, certificate):
    """Gives the URL of one of servers.py's environments, and starts its release's process if need be."""
    folder = Folder(tmp_path_factory.mktemp("servers"))

    @functools.cache
    def ports(release):
        script = Path(__file__).with_name("servers.py")
        server = folder.spawn(python(release), script, certificate, certificate.with_suffix(".key"))
        return json.loads(server.says(r'\{"plain".*\}')[0])

    def url(name, release="0.10", listener="plain", scheme="ws"):
        return f"{scheme}://127.0.0.1:{ports(release)[listener]}/{name}"

    with folder:
        yield url
