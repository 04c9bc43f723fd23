"""Posting findings and faults to an address that the user names, from a thread of its own."""

import asyncio
import math
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

from ..core.errors import HanetError, counted
from ..sources import redact
from ..study.database import Entry

BACKLOG, _MOST_ERRORS = 10_000, 20
_PAUSES_S = (0.25, 0.5, 1, 2, 4)
_LOSS_SHOWN_S = 24 * 3600
_TIMEOUT_S, _LAST_WAIT_S, _POLL_S = 10.0, 5.0, 0.05


class Notifier:
    """In order, each until it is taken. No redirect or proxy is followed, so nothing goes to another address."""

    def __init__(self, url: str, warn: Callable[[str], None]) -> None:
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise HanetError(f"--notify is {redact(url)!r}; expected an address such as https://host/path")
        self._url, self._warn, self._closing, self._abandoned = url, warn, False, False
        self._where = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"  # A hook's path is often its secret.
        self._waiting: deque[dict[str, Any]] = deque()
        self.undelivered = self._failures = 0
        self._last_loss = -math.inf
        self._thread = threading.Thread(target=lambda: asyncio.run(self._deliver()), name="hanet-notify", daemon=True)

    def listener(self, **about: str) -> Callable[[Sequence[Entry], object], None]:
        """A fault's message is left out, since it may hold the name of a patient's file."""

        def hear(entries: Sequence[Entry], picture: object) -> None:
            for entry in (entry for entry in entries if entry.event.type in ("finding", "fault")):
                if len(self._waiting) < BACKLOG:
                    event = entry.event.model_dump(exclude={"message"})
                    self._waiting.append({"message_id": uuid.uuid4().hex, "utc": entry.utc, **about, **event})
                else:
                    self._lose()

        return hear

    def _lose(self) -> None:
        self.undelivered += 1
        self._last_loss = time.monotonic()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def warnings(self) -> list[str]:
        found = []
        if self._failures:
            found.append(f"Notifications are not being delivered, with {self.waiting} waiting. Watch this page.")
        if time.monotonic() - self._last_loss < _LOSS_SHOWN_S:
            found.append(f"{counted(self.undelivered, 'notification')} could not be delivered, and will not be.")
        return found

    def __enter__(self) -> "Notifier":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing = True
        self._thread.join(_LAST_WAIT_S)
        if lost := self.undelivered + self.waiting:
            self._warn(
                f"warning: {counted(lost, 'notification')} did not reach {self._where}. The study holds every event"
            )
        self._abandoned = True

    async def _post(self, session: Any, message: dict[str, Any]) -> str | None:
        """Why it must be tried again, if it must."""
        import aiohttp

        try:
            async with session.post(self._url, json=message, allow_redirects=False) as answer:
                status = int(answer.status)
        except (aiohttp.ClientError, asyncio.TimeoutError, ValueError) as error:
            return type(error).__name__
        # A 500 may be about this one message, which must not hold up the others for ever.
        if status in (408, 429) or status > 500 or (status == 500 and self._failures < _MOST_ERRORS):
            return f"status {status}"
        if status >= 300:
            self._lose()
            self._warn(f"warning: {self._where} refused a notification, with status {status}")
        return None

    async def _deliver(self) -> None:
        import aiohttp

        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT_S)) as session:
            while (self._waiting or not self._closing) and not self._abandoned:
                if not self._waiting:
                    await asyncio.sleep(_POLL_S)
                elif cause := await self._post(session, self._waiting[0]):
                    if not self._failures:
                        self._warn(f"warning: {self._where} takes no notifications ({cause}); trying again")
                    self._failures += 1
                    await asyncio.sleep(_PAUSES_S[0 if self._closing else min(self._failures, len(_PAUSES_S)) - 1])
                else:
                    self._failures = 0
                    self._waiting.popleft()
