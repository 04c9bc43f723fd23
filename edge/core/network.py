"""Whether an address is this device's own, and TLS for one that is not."""

import ipaddress
import ssl
from pathlib import Path

from .errors import HanetError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_own(peer: str, reached: str) -> bool:
    """Whether a connection comes from this device."""
    return is_loopback(peer) or peer == reached


def tls_context(purpose: ssl.Purpose, cert: Path | None, key: Path | None, ca: Path | None = None) -> ssl.SSLContext:
    """From the files of --cert, --key and --ca."""
    if bool(cert) != bool(key):
        raise HanetError("--cert and --key go together: give both")
    if absent := [path for path in (ca, cert, key) if path and not path.is_file()]:
        raise HanetError(f"{absent[0]} does not exist")
    problem = f"{ca} is not a certificate in PEM"
    try:
        context = ssl.create_default_context(purpose, cafile=ca)
        problem = f"{cert} and {key} are not a certificate and its own key, in PEM, unencrypted"
        if cert:
            context.load_cert_chain(cert, key, password="")
    except ssl.SSLError as error:
        raise HanetError(problem) from error
    return context
