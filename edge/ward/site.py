"""The ward's pages: the overview, and each bed's own below it."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Annotated

from aiohttp import web
from pydantic import BaseModel, Field

from ..bedside.routes import StudyPage, asset, monitoring_routes, posted, study_routes
from .bed import Bed
from .ward import Ward

_PAUSE_S = 0.4
_BED = r"/beds/{bed:[\w-]+}"


class _Start(BaseModel):
    title: Annotated[str, Field(max_length=200)] | None = None
    resume: bool = False


class _End(BaseModel):
    study: str


class _Pages:
    def __init__(self, ward: Ward) -> None:
        self._ward = ward
        self.threads = ThreadPoolExecutor(
            len(ward.beds)
        )  # A start can take minutes, which no bed's pictures may wait for.
        self.open: dict[str, StudyPage] = {}

    def _bed(self, request: web.Request) -> Bed:
        if (bed := self._ward.beds.get(request.match_info["bed"])) is None:
            raise web.HTTPNotFound(text="the ward has no such bed")
        return bed

    def of_bed(self, request: web.Request) -> StudyPage:
        if (state := (bed := self._bed(request)).page_state) is None:
            raise web.HTTPNotFound(text=f"{bed.name} has no examination")
        if bed.name not in self.open or self.open[bed.name].page_state is not state:
            self.open[bed.name] = StudyPage(state)
        return self.open[bed.name]

    async def overview(self, request: web.Request) -> web.Response:
        return asset(request.match_info.get("name", "ward.html"))

    async def state(self, request: web.Request) -> web.Response:
        await asyncio.sleep(_PAUSE_S if "again" in request.query else 0)
        return web.json_response({"beds": [bed.status() for bed in self._ward.beds.values()]})

    async def start(self, request: web.Request) -> web.Response:
        bed, asked = self._bed(request), await posted(request, _Start)
        await asyncio.wrap_future(self.threads.submit(bed.start, (asked.title or "").strip() or None, asked.resume))
        return web.json_response(bed.status())

    async def end(self, request: web.Request) -> web.Response:
        bed, asked = self._bed(request), await posted(request, _End)
        await asyncio.wrap_future(self.threads.submit(bed.end, asked.study))
        return web.json_response(bed.status())

    async def with_slash(self, request: web.Request) -> web.Response:
        return web.Response(status=308, headers={"Location": f"{self._bed(request).name}/"})


@asynccontextmanager
async def ward_site(ward: Ward) -> AsyncIterator[list[web.RouteDef]]:
    pages = _Pages(ward)
    yield [
        web.get("/", pages.overview),
        web.get(r"/{name:[\w-]+\.(?:js|css|txt)}", pages.overview),
        web.get("/state", pages.state),
        web.get(_BED, pages.with_slash),
        web.post(f"{_BED}/start", pages.start),
        web.post(f"{_BED}/end", pages.end),
        *study_routes(_BED, pages.of_bed),
        *monitoring_routes(ward.metrics),
    ]
    pages.threads.shutdown(wait=False)
    await asyncio.gather(*(page.close() for page in pages.open.values()))
