"""The options of every command that serves a page."""

import socket
from pathlib import Path
from typing import Annotated

from typer import Option

from ..edge.web.access import DEFAULT_PORT, Access
from .command import Group
from .terminal import Terminal


def access_options(
    host: Annotated[str, Option(help="Any address but loopback needs a token and TLS.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = DEFAULT_PORT,
    token: Annotated[str | None, Option(envvar="HANET_TOKEN", help="What a browser must present.")] = None,
    allow_host: Annotated[list[str] | None, Option(help="Another host name that the page answers to.")] = None,
    cert: Annotated[Path | None, Option(metavar="PEM", help="A certificate, to serve it over TLS.")] = None,
    key: Annotated[Path | None, Option(metavar="PEM", help="The certificate's private key.")] = None,
    no_tls: Annotated[bool, Option("--no-tls", help="Serve other machines without encryption.")] = False,
) -> Access:
    return Access(host, port, token, allow_host or (), cert, key, no_tls)


AccessOption = Annotated[Access, Group(access_options)]


def announce(terminal: Terminal, access: Access, listener: socket.socket) -> None:
    terminal.rest()
    # A log is read by more people than a terminal, so it does not get the token.
    terminal.note(f"The page is at {access.url(listener, with_token=terminal.err.is_terminal)}")
