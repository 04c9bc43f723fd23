"""Whether two URLs lead to one stream, however they are spelt."""

import ipaddress
import re
import socket
from contextlib import suppress
from functools import cached_property
from urllib.parse import parse_qs, urlsplit

from ..core.errors import HanetError
from ..sources import redact

_USUAL_PORTS = {"http": 80, "https": 443, "rtsp": 554, "rtsps": 322, "rtmp": 1935, "rtmps": 443, "ftp": 21}
_DATAGRAMS = ("udp", "rtp", "srt")
_WITHOUT_PATHS = ("tcp", "tls")


class Address:
    """A source either listens on a port of this machine, or asks another for a stream."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(re.sub(r"://.*@", "://", url))
            query = {name: values[-1] for name, values in parse_qs(parts.query, keep_blank_values=True).items()}
            port = parts.port or _USUAL_PORTS.get(parts.scheme, 0)
            self._listens = parts.scheme in ("udp", "rtp")
            if self._listens:
                port = int(query.get("localport") or query.get("localrtpport") or port)
        except ValueError:
            raise HanetError(f"{redact(url)} has no valid host and port") from None
        self._listens |= not parts.scheme.startswith("http") and (
            query.get("listen", "0") != "0" or query.get("mode") == "listener"
        )
        self._host, self._datagrams = parts.hostname or "", parts.scheme in _DATAGRAMS
        self._ports = {port, port + 1} if parts.scheme == "rtp" else {port}  # RTCP takes the next one.
        if parts.scheme == "srt":
            self._stream = query.get("streamid", "")
        else:
            self._stream = "" if parts.scheme in _WITHOUT_PATHS else f"{parts.path.rstrip('/')}?{parts.query}"

    @cached_property
    def _numbers(self) -> set[str]:
        """Its host's addresses, if it has any now. All that can only mean this machine count as one."""
        with suppress(OSError, UnicodeError):
            found = {str(entry[4][0]).removeprefix("::ffff:") for entry in socket.getaddrinfo(self._host, None)}
            return {"::1" if number.startswith("127.") or number in ("0.0.0.0", "::") else number for number in found}
        return set()

    @property
    def _is_group(self) -> bool:
        with suppress(ValueError):
            return ipaddress.ip_address(self._host).is_multicast
        return False

    def overlaps(self, other: "Address") -> bool:
        if (self._listens, self._datagrams) != (other._listens, other._datagrams) or not self._ports & other._ports:
            return False
        if self._listens and not (self._is_group and other._is_group):
            return True  # FFmpeg takes a UDP port on every interface, whichever host the URL names.
        if not self._listens and self._stream != other._stream:
            return False
        return self._host == other._host or bool(self._numbers & other._numbers)
