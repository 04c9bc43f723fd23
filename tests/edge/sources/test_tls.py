import socketserver
import ssl
import subprocess
import threading
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from media import write_clip

from hanet.edge import HanetError, Source
from hanet.edge.sources import SourceLostError


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Starts a server of a clip, under a self-signed certificate for `name`. `asked` has the requests that came."""
    clip = write_clip(tmp_path / "clip.mkv", np.full((3, 64, 64, 3), 99, np.uint8)).read_bytes()
    for variable in ("SSL_CERT_FILE", "http_proxy"):
        monkeypatch.delenv(variable, raising=False)

    def start(name, body=clip):
        cert, key = tmp_path / f"{name}.crt", tmp_path / f"{name}.key"
        make = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name[-5:]}"
        rest = "-addext", f"subjectAltName={name}", "-keyout", key, "-out", cert
        subprocess.run([*make.split(), *rest], check=True, capture_output=True)
        (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(cert, key)
        asked = []

        def answer(connection, *_):
            with suppress(OSError), context.wrap_socket(connection, server_side=True) as secure:
                if request := secure.recv(4096):
                    asked.append(request)
                    secure.sendall(
                        b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
                    )

        server = stack.enter_context(socketserver.TCPServer(("127.0.0.1", 0), answer))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        return server.server_address[1], cert, asked

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize("scheme", ["https", "rtsps", "rtmps"])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
@pytest.mark.parametrize("trusted", [False, True], ids=["from no known authority", "for another name"])
def test_a_wrong_certificate_is_refused_before_the_password_is_sent(scheme, host, trusted, serve, monkeypatch):
    port, cert, asked = serve("DNS:other.example" if trusted else "DNS:localhost,IP:127.0.0.1")
    if trusted:
        monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    with pytest.raises((HanetError, SourceLostError), match=r"certificate.*SSL_CERT_FILE"):
        next(Source(f"{scheme}://user:secret@{host}:{port}/clip.mkv").captures())
    assert not asked


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_the_sites_own_authority_can_be_named(host, serve, monkeypatch):
    port, cert, asked = serve("DNS:localhost,IP:127.0.0.1")
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    assert next(Source(f"https://{host}:{port}/clip.mkv").captures()).image.shape == (64, 64, 3)
    with suppress(SourceLostError):
        next(Source(f"rtsps://{host}:{port}/live").captures())
    assert asked[-1].startswith(b"OPTIONS rtsps://")
    monkeypatch.setenv("SSL_CERT_FILE", f"{cert}.absent")
    with pytest.raises(HanetError, match="not a file"):
        Source(f"https://{host}:{port}/clip.mkv")


def test_a_playlist_cannot_lead_to_a_server_that_is_not_checked(serve, monkeypatch):
    other, _, asked = serve("DNS:other.example")
    lines = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttps://127.0.0.1:{other}/clip.ts\n#EXT-X-ENDLIST\n"
    port, cert, _ = serve("IP:127.0.0.1", lines.encode())
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    with pytest.raises(HanetError, match="HLS"):
        Source(f"https://127.0.0.1:{port}/list.m3u8")
    assert not asked
