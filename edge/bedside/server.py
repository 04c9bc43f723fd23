"""The page's server, on a thread of its own. It keeps nothing for a browser: each asks for the present state."""

import asyncio
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from typing import Annotated

from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from ..core.errors import HanetError, validation_message
from ..study.database import Decision
from .access import Access
from .page_state import PageState

HEARTBEAT_S = 1.0
"""The longest that a request for news is held. After three times that, the page calls the server dead."""
_ASSETS = {
    "/": ("live.html", "text/html"),
    "/live.css": ("live.css", "text/css"),
    "/timeline.css": ("timeline.css", "text/css"),
    "/live.js": ("live.js", "text/javascript"),
    "/findings.js": ("findings.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class _MarkRequest(BaseModel):
    study: str
    """A tab that was left open must not mark the next patient's finding of the same number."""
    finding: int
    frame_index: Annotated[int, Field(ge=0, lt=1 << 40)]
    decision: Decision | None
    note: Annotated[str, Field(max_length=500)] = ""


class _Site:
    def __init__(self, page_state: PageState, access: Access, port: int) -> None:
        self._page_state, self._access, self._cookie = page_state, access, f"hanet-{port}"
        self._news = asyncio.Event()
        self._assets = {
            path: (files(__package__) / "templates" / name).read_bytes() for path, (name, _) in _ASSETS.items()
        }
        self.served = 0
        """The newest version that a browser has been sent."""

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard], client_max_size=16 << 10)
        app.add_routes([web.get(path, self._asset) for path in _ASSETS])
        app.add_routes([web.get("/state", self._state), web.get(r"/findings/{id:\d{1,9}}", self._pictures)])
        app.add_routes([web.post("/marks", self._mark)])
        return app

    def wake(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    @web.middleware
    async def _guard(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        host = request.headers.get("Host", "")
        if not self._access.knows_host(host, request.get_extra_info("sockname", [""])[0]):
            raise web.HTTPForbidden(text="This page is not served under that host name. --allow-host adds one.")
        if request.headers.get("Origin") not in (None, f"http://{host}", f"https://{host}"):
            raise web.HTTPForbidden(text="Another site may not use this page.")
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not self._access.admits(request.query.get("token") or bearer or request.cookies.get(self._cookie)):
            raise web.HTTPUnauthorized(text="This page needs its token: add ?token=... to the address.")
        response = await handler(request)
        response.headers.update(_HEADERS)
        if self._access.token and "token" in request.query:
            response.set_cookie(self._cookie, self._access.token, httponly=True, samesite="Strict")
        return response

    async def _asset(self, request: web.Request) -> web.Response:
        return web.Response(body=self._assets[request.path], content_type=_ASSETS[request.path][1], charset="utf-8")

    async def _state(self, request: web.Request) -> web.Response:
        since = 0
        with suppress(ValueError):
            since = int(request.query.get("since", 0)) if request.query.get("boot") == self._page_state.boot else 0
        if since == self._page_state.version:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._news.wait(), HEARTBEAT_S)
        state = self._page_state.state(since)
        self.served = state["version"]
        return web.json_response(state)

    async def _pictures(self, request: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(self._page_state.pictures, int(request.match_info["id"])))

    async def _mark(self, request: web.Request) -> web.Response:
        if request.content_type != "application/json":
            raise web.HTTPUnsupportedMediaType(text="a mark is sent as application/json")
        try:
            mark = _MarkRequest.model_validate_json(await request.read())
            if mark.study != self._page_state.study.id:
                raise HanetError("this page shows another study: reload it")
            await asyncio.to_thread(self._page_state.mark, mark.finding, mark.frame_index, mark.decision, mark.note)
        except ValidationError as error:
            raise web.HTTPBadRequest(text=validation_message(error)) from error
        except HanetError as error:
            raise web.HTTPConflict(text=str(error)) from error
        return web.json_response({"stored": True})


@contextmanager
def serving(page_state: PageState, access: Access, listener: socket.socket) -> Iterator[None]:
    loop = asyncio.new_event_loop()
    site = _Site(page_state, access, listener.getsockname()[1])
    runner = web.AppRunner(site.application(), access_log=None, shutdown_timeout=0.1)

    async def start() -> None:
        await runner.setup()
        await web.SockSite(runner, listener).start()

    async def stop() -> None:
        for _ in range(20):  # An open page is given a moment to learn how the run ended.
            if site.served not in (0, page_state.version):
                await asyncio.sleep(0.05)
        await runner.cleanup()
        if unfinished := asyncio.all_tasks() - {asyncio.current_task()}:  # Requests that were held, and are cancelled.
            await asyncio.wait(unfinished, timeout=HEARTBEAT_S)

    thread = threading.Thread(target=loop.run_forever, name="hanet-page", daemon=True)
    thread.start()
    page_state.changed = lambda: loop.call_soon_threadsafe(site.wake)
    try:
        asyncio.run_coroutine_threadsafe(start(), loop).result()
        yield
    finally:
        page_state.changed = lambda: None
        asyncio.run_coroutine_threadsafe(stop(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
