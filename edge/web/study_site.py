"""Each study's own address, `/studies/ID/`, and the worklist above them."""

import asyncio
import math
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from aiohttp import web
from prometheus_client.exposition import choose_encoder
from pydantic import BaseModel, Field

from ..hospital.metrics import Metrics
from ..report.pictures import decode_jpeg, shrunk
from ..report.writing import write_report
from ..study.database import Study
from .gallery import FrameGallery
from .intake import take_frame
from .page_state import PageState
from .routes import StudyPage, page_routes, redirect, study_routes
from .worklist import Worklist

PAUSE_S = 0.4
"""Between the answers to a list of beds or of studies."""
KEPT = 3
"""How many stored studies stay in memory while no tab shows them."""
_FRESH_S = 2.0
_THUMBNAIL = 240
_STUDY = "/studies/{study:[0-9a-f]{12}}"
_REPORT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; base-uri 'none'; frame-ancestors 'none'"


class _WorklistRequest(BaseModel):
    search: str = ""
    waiting: bool = False
    most: Annotated[int, Field(ge=0)] = 100


class _ReportRequest(BaseModel):
    sort: Literal["score", "time"] = "score"
    confirmed_only: bool = False


def _written(study: Study, asked: _ReportRequest, kind: str) -> bytes:
    """For the request that asks for it. Nothing of it stays on the disk."""
    with tempfile.TemporaryDirectory() as scratch:
        page = Path(scratch) / "report.html"
        write_report(study, page, asked.sort, confirmed_only=asked.confirmed_only, pdf=kind == "pdf")
        return page.with_suffix(f".{kind}").read_bytes()


class StudySite:
    """Made and used on the server's thread. `held` gives the studies that are in memory anyway, such as a run's.

    With no `folder`, it serves the one study that is held.
    """

    def __init__(self, metrics: Metrics, folder: Path | None, held: Callable[[], Iterable[PageState]] = tuple) -> None:
        self._metrics, self._held = metrics, held
        self.worklist = Worklist(folder) if folder else None
        self._pages: dict[str, StudyPage] = {}
        """The one that was asked for last comes last."""
        self._opening = asyncio.Lock()
        self._reporting = asyncio.Lock()  # Or reports could take every thread from the marks and the pictures.
        self._listing: asyncio.Future[None] | None = None
        self._listed = -math.inf
        self._list()

    def warnings(self) -> list[str]:
        """About the device, and not any one study."""
        return self._metrics.warnings()

    def surroundings(self) -> dict[str, Any]:
        return {"worklist": bool(self.worklist), "beds": None, "warnings": self.warnings()}

    def _list(self) -> asyncio.Future[None] | None:
        if self.worklist and (self._listing is None or self._listing.done()):
            live = {str(state.study.path.absolute().parent): state for state in self._held()}
            self._listing = asyncio.ensure_future(asyncio.to_thread(self.worklist.refresh, live))
            self._listed = time.monotonic()
        return self._listing

    async def listed(self) -> None:
        if listing := self._list():
            await asyncio.wait([listing])

    async def keep_up(self, request: web.Request) -> None:
        """Paces a page that asks again and again. None waits for long, since a disk may hang."""
        self._forget()
        if "again" in request.query:
            if time.monotonic() - self._listed > _FRESH_S:
                self._list()
            await asyncio.sleep(PAUSE_S)
        elif listing := self._list():
            await asyncio.wait([listing], timeout=PAUSE_S)

    def _forget(self) -> None:
        held = list(self._held())
        others = {study: page for study, page in self._pages.items() if page.page_state not in held}
        idle = [study for study, page in others.items() if not page.page_state.live and not page.open_tabs()]
        for study in (*idle[:-KEPT], *(study for study, page in others.items() if page.page_state.live)):
            del self._pages[study]

    def _held_state(self, request: web.Request) -> PageState | None:
        return next((state for state in self._held() if state.study.id == request.match_info["study"]), None)

    async def _folder(self, request: web.Request) -> Path:
        if state := self._held_state(request):
            return state.study.path.parent
        study, listing = request.match_info["study"], None
        while self.worklist:
            if folder := self.worklist.folder_of(study):
                return folder
            if not (listing := listing or self._list()) or listing.done():
                break
            await asyncio.wait([listing], timeout=0.1)
        raise web.HTTPNotFound(text="this server does not have that study")

    async def _study(self, request: web.Request) -> Study:
        study = await asyncio.to_thread(Study, await self._folder(request))
        if study.id != request.match_info["study"]:
            raise web.HTTPNotFound(text="another study has taken that study's folder")
        return study

    def page_of(self, state: PageState) -> StudyPage:
        page = self._pages.pop(state.study.id, None)
        if page is None or page.page_state is not state:
            page = StudyPage(state)
        self._pages[state.study.id] = page
        self._forget()
        return page

    async def _page(self, request: web.Request) -> StudyPage:
        def known() -> PageState | None:
            page = self._pages.get(request.match_info["study"])
            return self._held_state(request) or (page.page_state if page and not page.page_state.live else None)

        if state := self._held_state(request):
            return self.page_of(state)
        study = await self._study(request)  # Each time, since its folder may have become another's.
        if not (state := known()):
            async with self._opening:
                state = known() or await asyncio.to_thread(PageState, study)
        return self.page_of(known() or state)

    async def _thumbnail(self, request: web.Request) -> web.Response:
        """A list shows it without reading the study's events."""
        state = self._held_state(request)
        gallery = state.gallery if state else FrameGallery(await self._study(request), None)

        def read() -> bytes | None:
            if (index := request.match_info["index"]) == "latest":
                frame = state.latest_frame() if state else None
            else:
                frame = decode_jpeg(jpeg) if (jpeg := gallery.jpeg(int(index))) else None
            return None if frame is None else shrunk(frame, _THUMBNAIL, 80)

        if not (content := await asyncio.to_thread(read)):
            raise web.HTTPNotFound
        return web.Response(body=content, content_type="image/jpeg")

    async def _report(self, request: web.Request) -> web.Response:
        asked, kind = _ReportRequest.model_validate(dict(request.query)), request.match_info["kind"]
        async with self._reporting:
            content = await asyncio.to_thread(_written, study := await self._study(request), asked, kind)
        if kind == "pdf":
            saved = {"Content-Disposition": f'attachment; filename="report-{study.id}.pdf"'}
            return web.Response(body=content, content_type="application/pdf", headers=saved)
        policy = {"Content-Security-Policy": _REPORT_POLICY}
        return web.Response(body=content, content_type="text/html", charset="utf-8", headers=policy)

    async def _health(self, request: web.Request) -> web.Response:
        found = self._metrics.health()
        return web.json_response(found, status=200 if found["status"] == "ok" else 503)

    async def _exposition(self, request: web.Request) -> web.Response:
        encode, kind = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(self._metrics.registry), headers={"Content-Type": kind})

    async def _worklist_state(self, request: web.Request) -> web.Response:
        asked = _WorklistRequest.model_validate(dict(request.query))
        await self.keep_up(request)
        assert self.worklist
        unread, found = self.worklist.unread, self.worklist.examinations(asked.search, asked.waiting)
        listed = {"examinations": found[: asked.most], "found": len(found), "unread": unread}
        return web.json_response(listed | {"site": self.surroundings()})

    def home(self) -> list[web.RouteDef]:
        """`/` leads to a lone study's own address, so that a tab stays with it when another is served on this port."""
        if self.worklist:
            return [web.get("/", redirect("studies/"))]
        (state,) = self._held()

        async def page(request: web.Request) -> StudyPage:
            return self.page_of(state)

        for_scripts = [route for route in study_routes("", page, self.surroundings) if route.path != "/"]
        intake = web.post("/frames", partial(take_frame, state.intake))
        return [web.get("/", redirect(f"studies/{state.study.id}/")), intake, *for_scripts]

    def routes(self) -> list[web.RouteDef]:
        listing = [
            web.get("/studies", redirect("studies/")),
            *page_routes("/studies", "worklist"),
            web.get("/studies/state", self._worklist_state),
        ]
        return [
            *self.home(),
            *(listing if self.worklist else []),
            web.get(_STUDY, redirect("{study}/")),
            web.get(_STUDY + r"/thumbnails/{index:\d{1,9}|latest}.jpg", self._thumbnail),
            web.get(_STUDY + "/report.{kind:html|pdf}", self._report),
            *study_routes(_STUDY, self._page, self.surroundings),
            web.get("/healthz", self._health),
            web.get("/metrics", self._exposition),
        ]

    async def close(self) -> None:
        if self.worklist:
            self.worklist.closed = True
        await asyncio.gather(*(page.close() for page in self._pages.values()))
