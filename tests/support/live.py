"""Real processes and loopback servers, for tests of a run from the outside."""

import json
import os
import queue
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress

import psutil
from tools import some_frames

from hanet.edge.imaging.frames import encode_jpeg

PATIENCE_S = 60
JPEGS = [encode_jpeg(frame) for frame in some_frames(16)]


class Command:
    """`hanet ... --json` in a process of its own."""

    def __init__(self, *arguments, environment=None):
        self.process = subprocess.Popen(
            [sys.executable, "-m", "hanet.cli", *map(str, arguments), "--json"],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | (environment or {}),
            start_new_session=True,
        )
        self.events, self._lines = [], queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        for line in self.process.stdout:
            self._lines.put(json.loads(line))
        self._lines.put(None)

    def url(self):
        said = ""
        for line in self.process.stderr:
            said += line
            if found := re.search(r"The page is at (https?://[^?\s]+)", line):
                return found[1]
        raise AssertionError(said)

    def until(self, **fields):
        """The next event that has these fields."""
        while event := self._lines.get(timeout=PATIENCE_S):
            self.events.append(event)
            if fields.items() <= event.items():
                return event
        raise AssertionError(f"it ended without {fields}: {self.events[-3:]} {self.process.stderr.read()}")

    def fault(self, kind, state="began"):
        return self.until(type="fault", kind=kind, state=state)

    def scored(self):
        return self.until(type="frame", status="scored")

    def engine(self):
        (child,) = psutil.Process(self.process.pid).children()
        return child

    def end(self, number=signal.SIGTERM):
        """Signal the whole group, as a terminal does, and return the exit status."""
        os.killpg(self.process.pid, number)
        self.events += iter(lambda: self._lines.get(timeout=PATIENCE_S), None)
        return self.process.wait(PATIENCE_S)

    def frames(self):
        return [event for event in self.events if event["type"] == "frame"]

    def close(self):
        with suppress(psutil.Error):
            for child in psutil.Process(self.process.pid).children():
                child.kill()
        self.process.kill()
        self.process.wait()


class Camera:
    """Serves MJPEG over HTTP at 10 frames a second. `pictures` may be changed at any time; with none it is silent."""

    def __init__(self, pictures=JPEGS):
        self.pictures, self.connections = pictures, threading.Semaphore(0)
        self._listener = socket.socket()
        self._listener.bind(("127.0.0.1", 0))
        self.url = f"http://me:s3cret@127.0.0.1:{self._listener.getsockname()[1]}/live.mjpg"
        self._hung_up = threading.Event()

    def plug_in(self):
        self._listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def hang_up(self):
        hung_up, self._hung_up = self._hung_up, threading.Event()
        hung_up.set()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.hang_up()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(
                    target=self._send, args=(self._listener.accept()[0], self._hung_up), daemon=True
                ).start()

    def _send(self, client, hung_up):
        with client, suppress(OSError):
            client.recv(4096)
            self.connections.release()
            client.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace;boundary=x\r\n\r\n")
            sent = 0
            while not hung_up.wait(0.1):
                if pictures := self.pictures:
                    jpeg, sent = pictures[sent % len(pictures)], sent + 1
                    head = f"--x\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                    client.sendall(head.encode() + jpeg + b"\r\n")


def eventually(condition):
    """The condition's first true value."""
    deadline = time.monotonic() + PATIENCE_S
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def ask(url, body=None, **options):
    """The status and the text of an answer."""
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(**options))
    try:
        with opener.open(request, timeout=PATIENCE_S) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def server(*command, port):
    """A program that listens on a port of this machine."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: any(link.laddr.port == port for link in psutil.Process(process.pid).net_connections()))
            yield
        finally:
            process.kill()
