"""Where the page listens, and who may use it."""

import hmac
import socket
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlsplit

from ..core.errors import HanetError
from ..core.network import is_loopback, tls_context

DEFAULT_PORT = 8420
_SHORTEST_TOKEN = 16


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    token: str | None = None
    names: Sequence[str] = ()
    """Host names under which the page may be asked for, besides its addresses and this machine's own name."""
    cert: Path | None = None
    key: Path | None = None
    no_tls: bool = False

    def __post_init__(self) -> None:
        advice = "`openssl rand -hex 16` makes one; give it in HANET_TOKEN or with --token"
        if not self.token and not is_loopback(self.host):
            raise HanetError(
                f"--host {self.host} shows a patient's frames to other machines, so it needs a token: {advice}"
            )
        if self.token and not (
            len(self.token) >= _SHORTEST_TOKEN and self.token.isascii() and self.token.isprintable()
        ):
            raise HanetError(f"a token is at least {_SHORTEST_TOKEN} ASCII characters: {advice}")
        if self.no_tls and (self.cert or self.key):
            raise HanetError("--no-tls contradicts --cert and --key: give one or the other")
        if not (self.tls() or self.no_tls or is_loopback(self.host)):
            raise HanetError(
                f"--host {self.host} sends the token and a patient's frames over the network, so it needs TLS: "
                "give --cert and --key, or --no-tls if something else encrypts them"
            )

    def tls(self) -> ssl.SSLContext | None:
        return tls_context(ssl.Purpose.CLIENT_AUTH, self.cert, self.key) if self.cert or self.key else None

    def listen(self) -> socket.socket:
        """Done before anything else, so that a port that is taken costs no study."""
        try:
            family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
            return socket.create_server((self.host, self.port), family=family)
        except OSError as error:
            cause = (error.strerror or str(error)).partition(" (")[0]
            raise HanetError(
                f"the page cannot listen on {self.host}:{self.port}: {cause}. Try another --port"
            ) from error

    def url(self, listener: socket.socket, *, with_token: bool) -> str:
        host = socket.gethostname() if self.host in ("0.0.0.0", "::", "") else self.host
        query = f"?token={quote(self.token, safe='') if with_token else 'TOKEN'}" if self.token else ""
        scheme = "https" if self.cert else "http"
        return f"{scheme}://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/{query}"

    def knows_host(self, header: str, reached: str) -> bool:
        """Any other name could be a stranger's that resolves to this machine. The port is free, for tunnels."""
        try:
            name = urlsplit(f"//{header}").hostname or ""
        except ValueError:
            return False
        own = [] if is_loopback(self.host) else [self.host, socket.gethostname(), f"{socket.gethostname()}.local"]
        return is_loopback(name) or name in (reached, *(known.lower() for known in (*own, *self.names)))

    def admits(self, token: str | None) -> bool:
        return not self.token or hmac.compare_digest((token or "").encode(errors="replace"), self.token.encode())
