"""One study's page: its files, its state, its pictures and its marks. Every address in the page is relative."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.resources import files
from typing import Annotated, Any, TypeVar

from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from ..core.errors import HanetError, validation_message
from ..rendering.pages import render
from ..study.changes import Change, Index
from ..study.database import NotStoredError
from .page_state import PageState

HEARTBEAT_S = 1.0
"""The longest that a request for news is held. After three times that, the page calls the server dead."""
_PAUSE_S = 0.1
"""However fast frames come, a page costs no more than one answer in this time. A hidden tab's own timers are slowed."""
_MOST_FRAMES = 500
_ASSET = r"/{name:[\w-]+\.(?:js|css|txt)}"
_TYPES = {"js": "text/javascript", "css": "text/css", "txt": "text/plain"}
_Body = TypeVar("_Body", bound=BaseModel)
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class _ChangeRequest(BaseModel):
    study: str
    """A tab that was left open must not mark the next patient's finding of the same number."""
    change: Change


class _PatientRequest(BaseModel):
    same: bool = False
    title: Annotated[str, Field(max_length=200)] | None = None


class _Window(BaseModel):
    first: Index
    last: Index


class _Moment(BaseModel):
    time_s: Annotated[float, Field(allow_inf_nan=False)]


class _Chosen(BaseModel):
    frames: Annotated[list[Index], Field(max_length=_MOST_FRAMES)]


@functools.cache
def _assets() -> dict[str, bytes]:
    shared = files("hanet.edge.report") / "templates" / "timeline.css"
    return {file.name: file.read_bytes() for file in (*(files(__package__) / "static").iterdir(), shared)}


async def asset(page: str, request: web.Request) -> web.Response:
    """The file that the route names, or else the page itself."""
    if not (name := request.match_info.get("name")):
        return web.Response(body=render("hanet.edge.web", "shell.html", page=page), content_type="text/html")
    if name not in _assets():
        raise web.HTTPNotFound
    return web.Response(body=_assets()[name], content_type=_TYPES[name.rpartition(".")[2]], charset="utf-8")


def page_routes(prefix: str, page: str) -> list[web.RouteDef]:
    return [web.get(prefix + path, functools.partial(asset, page)) for path in ("/", _ASSET)]


def redirect(address: str) -> Handler:
    """To a relative address, which may name parts of the route. The query goes along, since it may hold the token."""

    async def handler(request: web.Request) -> web.Response:
        query = request.rel_url.raw_query_string
        location = address.format_map(request.match_info) + (query and f"?{query}")
        return web.Response(status=307, headers={"Location": location})

    return handler


async def posted(request: web.Request, kind: type[_Body]) -> _Body:
    if request.content_type != "application/json":
        raise web.HTTPUnsupportedMediaType(text="it must be sent as application/json")
    return kind.model_validate_json(await request.read())


@web.middleware
async def explaining(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ValidationError as error:
        raise web.HTTPBadRequest(text=validation_message(error)) from error
    except HanetError as error:
        raise web.HTTPConflict(text=str(error)) from error


class _News:
    """Wakes the requests that wait. A study's state holds this and not its page, or neither would be freed."""

    def __init__(self) -> None:
        self.next, self._loop = asyncio.Event(), asyncio.get_running_loop()

    def tell(self) -> None:
        """Safe from any thread, even after the server has stopped."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        self.next.set()
        self.next = asyncio.Event()


class StudyPage:
    """Made and used on the server's thread."""

    def __init__(self, page_state: PageState) -> None:
        self.page_state, self._news = page_state, _News()
        self._tabs: dict[str, tuple[int, float]] = {}
        """The version that each was last sent, and when."""
        self._refresh: asyncio.Future[None] | None = None
        page_state.changed = self._news.tell

    async def close(self) -> None:
        """Each open tab is given a moment to learn how the run ended."""
        for _ in range(30):
            if any(version < self.page_state.version for version, _ in self.open_tabs().values()):
                await asyncio.sleep(0.05)

    def open_tabs(self) -> dict[str, tuple[int, float]]:
        return {tab: sent for tab, sent in self._tabs.items() if time.monotonic() - sent[1] < 3 * HEARTBEAT_S}

    async def page(self, request: web.Request) -> web.Response:
        return await asset("live", request)

    async def state(self, request: web.Request, site: Callable[[], dict[str, Any]]) -> web.Response:
        since = 0
        with suppress(ValueError):
            since = int(request.query.get("since", 0)) if request.query.get("boot") == self.page_state.boot else 0
        if since:
            await asyncio.sleep(_PAUSE_S)
        if self._refresh is None or self._refresh.done():  # It is not awaited, since a disk may hang.
            self._refresh = asyncio.ensure_future(asyncio.to_thread(self.page_state.refresh))
        if since == self.page_state.version:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._news.next.wait(), HEARTBEAT_S - _PAUSE_S)
        state = self.page_state.state(since)
        self._tabs = self.open_tabs() | {request.query.get("tab", ""): (state["version"], time.monotonic())}
        return web.json_response(state | {"site": site()})

    def _own(self, study: str | None) -> PageState:
        if study not in (None, self.page_state.study.id):
            raise HanetError("this page shows another study: reload it")
        return self.page_state

    async def frames(self, request: web.Request) -> web.Response:
        window, state = _Window.model_validate(dict(request.query)), self._own(request.query.get("study"))
        last = min(window.last, window.first + _MOST_FRAMES)
        return web.json_response(await asyncio.to_thread(state.frames, window.first, last))

    async def frame_at(self, request: web.Request) -> web.Response:
        return web.json_response(self.page_state.index_at(_Moment.model_validate(dict(request.query)).time_s))

    async def picture(self, request: web.Request) -> web.Response:
        gallery, is_outline = self._own(request.query.get("study")).gallery, request.match_info["kind"] == "png"
        read = functools.partial(gallery.outline, label=request.query.get("label")) if is_outline else gallery.jpeg
        if not (content := await asyncio.to_thread(read, int(request.match_info["index"]))):
            raise web.HTTPNotFound
        return web.Response(body=content, content_type="image/png" if is_outline else "image/jpeg")

    async def groups(self, request: web.Request) -> web.Response:
        chosen = await posted(request, _Chosen)
        return web.json_response(await asyncio.to_thread(self.page_state.gallery.groups, chosen.frames))

    async def history(self, request: web.Request) -> web.Response:
        return web.json_response(self.page_state.history(request.match_info["id"]))

    async def patient(self, request: web.Request) -> web.Response:
        answer = await posted(request, _PatientRequest)
        if answer.same and answer.title:
            raise web.HTTPBadRequest(text="give either same or a title")
        await asyncio.to_thread(self.page_state.confirm_patient, answer.same, answer.title)
        return web.json_response(self.page_state.row())

    async def change(self, request: web.Request) -> web.Response:
        sent = await posted(request, _ChangeRequest)
        state = self._own(sent.study)
        try:
            await asyncio.to_thread(state.change, sent.change)
        except HanetError as error:  # The page tries again, unless it is told that the change itself is wrong.
            kind = web.HTTPServiceUnavailable if isinstance(error, NotStoredError) else web.HTTPUnprocessableEntity
            raise kind(text=str(error)) from error
        return web.json_response({"boot": self.page_state.boot, "version": self.page_state.version})


def study_routes(
    prefix: str, find: Callable[[web.Request], Awaitable[StudyPage]], site: Callable[[], dict[str, Any]]
) -> list[web.RouteDef]:
    """`site` gives what the page tells of, beyond its own study."""

    def route(
        method: str, path: str, handle: Callable[[StudyPage, web.Request], Awaitable[web.Response]]
    ) -> web.RouteDef:
        async def handler(request: web.Request) -> web.Response:
            return await handle(await find(request), request)

        return (web.get if method == "GET" else web.post)(prefix + path, handler)

    return [
        route("GET", "/", StudyPage.page),
        route("GET", _ASSET, StudyPage.page),
        route("GET", "/state", functools.partial(StudyPage.state, site=site)),
        route("GET", "/frames", StudyPage.frames),
        route("GET", "/frame-at", StudyPage.frame_at),
        route("GET", r"/frames/{index:\d{1,9}}.{kind:jpg|png}", StudyPage.picture),
        route("GET", "/findings/{id}/history", StudyPage.history),
        route("POST", "/patient", StudyPage.patient),
        route("POST", "/groups", StudyPage.groups),
        route("POST", "/changes", StudyPage.change),
    ]
