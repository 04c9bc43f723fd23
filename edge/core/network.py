"""Whether an address is this device's own."""

import ipaddress


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_own(peer: str, reached: str) -> bool:
    """Whether a connection comes from this device."""
    return is_loopback(peer) or peer == reached
