"""The pages' server, on a thread of its own, and its guard. It keeps nothing for a browser but what it last sent."""

import asyncio
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

from aiohttp import web

from ..core.network import is_own
from ..hospital.metrics import Metrics
from ..rendering.pages import render
from .access import Access
from .page_state import PageState
from .routes import HEARTBEAT_S, Handler, explaining
from .study_site import StudySite

_HEADERS = {
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"


class _Guard:
    def __init__(self, access: Access, port: int) -> None:
        self._access, self._cookie = access, f"hanet-{port}"

    def _ask_for_token(self, request: web.Request, given: object) -> web.Response:
        if not request.path.endswith("/"):
            return web.Response(status=401, text="This page needs its token.")
        page = render("hanet.edge.web", "token.html", wrong=bool(given))
        policy = {"Content-Security-Policy": f"{_POLICY}; style-src 'unsafe-inline'"}
        return web.Response(status=401, body=page, content_type="text/html", charset="utf-8", headers=policy)

    async def _admitted(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        host, access = request.headers.get("Host", ""), self._access
        reached = request.get_extra_info("sockname", [""])[0]
        if not access.knows_host(host, reached):
            raise web.HTTPForbidden(text="This page is not served under that host name. --allow-host adds one.")
        if request.headers.get("Origin") not in (None, f"http://{host}", f"https://{host}"):
            raise web.HTTPForbidden(text="Another site may not use this page.")
        if request.path in ("/healthz", "/metrics") and is_own(request.remote or "", reached):
            return await handler(request)
        typed = request.method == "POST" and request.path.endswith("/")
        given = str((await request.post()).get("token", "")).strip() if typed else request.query.get("token")
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not access.admits(given or bearer or request.cookies.get(self._cookie)):
            return self._ask_for_token(request, given)
        response = web.Response(status=303, headers={"Location": "./"}) if typed else await handler(request)
        if access.token and given:
            response.set_cookie(self._cookie, access.token, httponly=True, samesite="Strict", secure=request.secure)
        return response

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        response = await self._admitted(request, handler)
        response.headers.update(_HEADERS)
        response.headers.setdefault("Content-Security-Policy", _POLICY)
        return response


@contextmanager
def serving_site(site: Callable[[], StudySite], access: Access, listener: socket.socket) -> Iterator[None]:
    loop, opened = asyncio.new_event_loop(), AsyncExitStack()
    guard = _Guard(access, listener.getsockname()[1]).guard
    app = web.Application(middlewares=[guard, explaining], client_max_size=16 << 10)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)

    async def start() -> None:
        app.add_routes((studies := site()).routes())
        opened.push_async_callback(studies.close)
        await runner.setup()
        await web.SockSite(runner, listener, ssl_context=access.tls()).start()

    async def stop() -> None:
        await opened.aclose()
        await runner.cleanup()
        if unfinished := asyncio.all_tasks() - {asyncio.current_task()}:  # Requests that were held, and are cancelled.
            await asyncio.wait(unfinished, timeout=HEARTBEAT_S)

    thread = threading.Thread(target=loop.run_forever, name="hanet-page", daemon=True)
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(start(), loop).result()
        yield
    finally:
        asyncio.run_coroutine_threadsafe(stop(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def serving(
    page_state: PageState, access: Access, listener: socket.socket, metrics: Metrics | None = None
) -> Iterator[None]:
    with serving_site(lambda: StudySite(metrics or Metrics(), None, lambda: [page_state]), access, listener):
        yield


def folder_site(folder: Path) -> StudySite:
    return StudySite(Metrics(), folder)
