"""A study's report, written for the request that asks for it. Nothing of it stays on the disk."""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Literal

from aiohttp import web
from pydantic import BaseModel

from ..report.writing import write_report
from ..study.database import Study

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; base-uri 'none'; frame-ancestors 'none'"


class _ReportRequest(BaseModel):
    sort: Literal["score", "time"] = "score"
    confirmed_only: bool = False


def _written(study: Study, asked: _ReportRequest, kind: str) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        page = Path(scratch) / "report.html"
        write_report(study, page, asked.sort, confirmed_only=asked.confirmed_only, pdf=kind == "pdf")
        return page.with_suffix(f".{kind}").read_bytes()


def report_route(prefix: str, find: Callable[[web.Request], Awaitable[Study]]) -> web.RouteDef:
    one_at_a_time = asyncio.Lock()  # Or reports could take every thread from the marks and the pictures.

    async def report(request: web.Request) -> web.Response:
        asked, kind = _ReportRequest.model_validate(dict(request.query)), request.match_info["kind"]
        async with one_at_a_time:
            content = await asyncio.to_thread(_written, study := await find(request), asked, kind)
        if kind == "pdf":
            saved = {"Content-Disposition": f'attachment; filename="report-{study.id}.pdf"'}
            return web.Response(body=content, content_type="application/pdf", headers=saved)
        policy = {"Content-Security-Policy": _POLICY}
        return web.Response(body=content, content_type="text/html", charset="utf-8", headers=policy)

    return web.get(prefix + "/report.{kind:html|pdf}", report)
