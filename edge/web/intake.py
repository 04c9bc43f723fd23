"""`POST /frames`: a picture goes into a run, and its event comes back."""

import asyncio
import itertools
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import BaseModel, Field, model_validator

from ..core.errors import HanetError
from ..imaging.frames import Image
from ..imaging.image_files import read_image
from ..sources.push import MAX_NAME, MAX_TIME_S, Pushed
from ..study.database import Entry
from ..study.events import FrameEvent, SummaryEvent
from ..study.pictures import Picture

if TYPE_CHECKING:
    from aiohttp.web import Request, Response

MAX_BYTES = 32 << 20
_Side = Annotated[int, Field(gt=0, le=8192)]


class _Posted(BaseModel, extra="forbid"):
    """A misspelt `time_s` would otherwise mistime a whole examination."""

    token: str | None = None
    name: Annotated[str, Field(max_length=MAX_NAME)] | None = None
    time_s: Annotated[float, Field(ge=0, le=MAX_TIME_S)] | None = None
    width: _Side | None = None
    height: _Side | None = None

    @model_validator(mode="after")
    def _both_sides(self) -> "_Posted":
        if bool(self.width) != bool(self.height):
            raise ValueError("raw RGB needs both width and height")
        return self

    def picture(self, content: bytes) -> Image | str:
        """Or why there is none."""
        if not (self.width and self.height):
            try:
                return read_image(Path("the frame"), content)
            except HanetError as error:
                return (
                    f"{error}. For raw RGB, give its width and height" if "not an image" in str(error) else str(error)
                )
        if len(content) != 3 * self.width * self.height:
            return f"{len(content)} bytes are not RGB pixels of width {self.width} and height {self.height}"
        return np.frombuffer(content, np.uint8).reshape(self.height, self.width, 3)


class Intake:
    """A run's frames get their events in the order in which they were pushed."""

    def __init__(self, pushed: Pushed) -> None:
        self._pushed, self._lock, self._heard = pushed, threading.Lock(), itertools.count()
        self._answers: dict[int, Future[FrameEvent]] = {}

    def hear(self, entries: Sequence[Entry], picture: Picture | None) -> None:
        with self._lock:
            for event in (entry.event for entry in entries):
                if isinstance(event, FrameEvent) and (answer := self._answers.pop(next(self._heard), None)):
                    answer.set_result(event)
                while isinstance(event, SummaryEvent) and self._answers:
                    self._answers.popitem()[1].set_exception(HanetError("the run ended before this frame was scored"))

    def add(self, picture: Image | str, posted: _Posted) -> asyncio.Future[FrameEvent]:
        (answer := Future[FrameEvent]()).set_running_or_notify_cancel()  # A sender that hangs up cannot cancel it.
        with self._lock:
            self._answers[self._pushed.add(picture, posted.time_s, posted.name)] = answer
        return asyncio.wrap_future(answer)


async def take_frame(intake: Intake | None, request: "Request") -> "Response":
    """A frame that cannot be read is recorded as that, so that the study shows the gap."""
    from aiohttp import web

    if intake is None:
        raise HanetError("no run here takes frames: that needs an examination under way, with the source push:")
    posted = _Posted.model_validate(dict(request.query))
    try:
        content = await request.clone(client_max_size=MAX_BYTES).read()
    except web.HTTPRequestEntityTooLarge:
        event = await intake.add(f"the frame is past the limit of {MAX_BYTES >> 20} MB", posted)
        return web.json_response(event.model_dump(), status=413)
    event = await intake.add(await asyncio.to_thread(posted.picture, content), posted)
    return web.json_response(event.model_dump())
