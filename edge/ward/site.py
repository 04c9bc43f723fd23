"""The ward's pages: the overview, and below it the worklist and each study's own."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

from aiohttp import web
from pydantic import BaseModel, Field

from ..web.intake import take_frame
from ..web.routes import page_routes, posted, redirect
from ..web.study_site import StudySite
from ..web.worklist import Row
from .bed import Bed
from .ward import Ward

_BED = r"/beds/{bed:[\w-]+}"


class _Start(BaseModel):
    title: Annotated[str, Field(max_length=200)] | None = None
    resume: bool = False


class _End(BaseModel):
    study: str


def _in_brief(bed: Bed) -> dict[str, Any]:
    row = state.row() if (state := bed.page_state) else {}
    told = {key: row.get(key) for key in ("study", "finding_count", "to_review", "newest_unreviewed")}
    return {"name": bed.name, "running": bed.running, "problem": bed.problem} | told


def _with_studies(bed: Bed, rows: list[Row]) -> dict[str, Any]:
    """`latest` is the bed's study, from the disk if it has had no run since the ward started."""
    status = bed.status()
    stored = [row for row in rows if row["folder"] == f"{bed.name}/{bed.stored_study}"] or rows
    latest = status["examination"] or (stored[0] if stored else None)
    others = [row for row in rows if latest and row["study"] != latest["study"]]
    return status | {
        "latest": latest,
        "unconfirmed": [row for row in others if not row["confirmed"]],
        "earlier_to_review": sum(row["to_review"] for row in others),
    }


class WardSite(StudySite):
    def __init__(self, ward: Ward) -> None:
        super().__init__(ward.metrics, ward.studies, lambda: filter(None, [b.page_state for b in ward.beds.values()]))
        self._ward = ward
        # A start can take minutes, which no bed's pictures may wait for.
        self.threads = ThreadPoolExecutor(len(ward.beds))

    def surroundings(self) -> dict[str, Any]:
        return super().surroundings() | {"beds": [_in_brief(bed) for bed in self._ward.beds.values()]}

    def _bed(self, request: web.Request) -> Bed:
        if (bed := self._ward.beds.get(request.match_info["bed"])) is None:
            raise web.HTTPNotFound(text="the ward has no such bed")
        return bed

    def _rows(self) -> dict[str, list[Row]]:
        """Each bed's studies, from the newest."""
        rows: dict[str, list[Row]] = {name: [] for name in self._ward.beds}
        for row in self.worklist.rows() if self.worklist else ():
            if "study" in row:
                rows.get(row["folder"].partition("/")[0], []).append(row)
        return rows

    async def state(self, request: web.Request) -> web.Response:
        await self.keep_up(request)
        beds = [_with_studies(self._ward.beds[name], rows) for name, rows in self._rows().items()]
        return web.json_response({"beds": beds, "warnings": self.warnings()})

    async def start(self, request: web.Request) -> web.Response:
        bed, asked = self._bed(request), await posted(request, _Start)
        await asyncio.wrap_future(self.threads.submit(bed.start, (asked.title or "").strip() or None, asked.resume))
        return web.json_response(bed.status())

    async def end(self, request: web.Request) -> web.Response:
        bed, asked = self._bed(request), await posted(request, _End)
        await asyncio.wrap_future(self.threads.submit(bed.end, asked.study))
        return web.json_response(bed.status())

    async def frame(self, request: web.Request) -> web.Response:
        bed = self._bed(request)
        return await take_frame(bed.page_state.intake if bed.running and bed.page_state else None, request)

    async def latest_study(self, request: web.Request) -> web.StreamResponse:
        bed = self._bed(request)
        if not bed.page_state:
            await self.listed()
        if not (latest := _with_studies(bed, self._rows()[bed.name])["latest"]):
            raise web.HTTPNotFound(text=f"{bed.name} has had no examination")
        return await redirect(f"../../studies/{latest['study']}/")(request)

    def home(self) -> list[web.RouteDef]:
        return [
            *page_routes("", "ward"),
            web.get("/state", self.state),
            web.get(_BED, redirect("{bed}/")),
            web.get(f"{_BED}/", self.latest_study),
            web.post(f"{_BED}/start", self.start),
            web.post(f"{_BED}/end", self.end),
            web.post(f"{_BED}/frames", self.frame),
        ]

    async def close(self) -> None:
        self.threads.shutdown(wait=False)
        await super().close()
