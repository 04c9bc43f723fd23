"""The report of one or several runs, as HTML, Markdown, CSV and JSON."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..edge.core.files import write_atomically
from ..edge.rendering.markdown import escaped, markdown_table
from ..edge.rendering.pages import render
from ..edge.rendering.spreadsheets import csv_bytes
from ..evaluation.metrics import Estimate
from .choice import Needs, NumberedRow, by_basis, entries, pareto_front, recommend
from .paper import METRICS
from .plot import plot
from .results import RESULTS, Latency, Results, Row, Run

_STAGES = ("decode", "prepare", "prefilter", "engine", "handover", "store")
_SPREAD = "Milliseconds: median / 95th / 99th percentile / worst."


class ReportTable(NamedTuple):
    title: str
    note: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def _spread(latency: Latency | None) -> str:
    return " / ".join(f"{value:.1f}" for _, value in latency) if latency else ""


def _number(value: float | None, digits: int = 1) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def _latency(row: Row) -> list[str] | None:
    if row.speed is None:
        return ["", "", "", _spread(row.alone_ms), ""] if row.alone_ms else None
    paced, packed = row.speed.paced, row.speed.back_to_back
    return [*map(_spread, (paced.event_ms, paced.engine_ms, packed.event_ms, packed.engine_ms)), str(paced.frames)]


def _costs(row: Row) -> list[str] | None:
    if (speed := row.speed) is None:
        return None
    power = (
        f"{t.watts:.1f} W, {t.joules_per_frame:.3g} J" if t.watts else "" for t in (speed.paced, speed.back_to_back)
    )
    sizes = _number(speed.memory_mb, 0), _number(speed.gpu_memory_mb, 0), _number(row.engine_mb)
    return [f"{speed.frames_per_s:.1f}, in batches of {speed.batch}", _number(speed.startup_s), *sizes, *power]


def _measured(metrics: Mapping[str, Estimate]) -> list[str]:
    return [str(metrics.get(name, "")) for name in METRICS]


def _accuracy(row: Row) -> list[str] | None:
    if (found := row.accuracy) is None:
        return None
    margin_error = (
        "" if found.margin_shift is None else f"{found.margin_shift:+.2f}",
        _number(found.margin_deviation, 2),
    )
    return [found.data, f"{found.threshold:.3g}", *_measured(found.metrics), *margin_error]


def tables(listed: Sequence[NumberedRow]) -> list[ReportTable]:
    """A column or a table with nothing in it is left out."""
    front = {entry.number for group in by_basis(listed).values() for entry in pareto_front(group)}

    def table(title: str, note: str, header: Sequence[str], cells: Callable[[Row], list[str] | None]) -> ReportTable:
        rows = [
            [f"{e.number}. {e.row.label}", *found]
            for e in listed
            if (not e.row.cascade or cells is _accuracy) and (found := cells(e.row))
        ]
        filled = [place for place in range(len(header) + 1) if any(row[place] for row in rows)]
        return ReportTable(
            title, note, [["", *header][place] for place in filled], [[row[p] for p in filled] for row in rows]
        )

    def remarks(entry: NumberedRow) -> str:
        row = entry.row
        said = [f"FAILED: {row.error}"] if row.error else []
        if entry.number in front:
            said.append("on the Pareto front")
        if row.accuracy and row.accuracy.fitted_on:
            said.append("its accuracy is from frames that it was fitted to")
        if row.accuracy and row.accuracy.verdict == "fail":
            said += row.accuracy.reasons
        if cascade := row.cascade:
            said.append(
                f"a mean: {cascade.screen} takes {cascade.screen_ms:.1f} ms, and passes {cascade.scored_share:.0%}"
            )
        if row.speed and row.speed.heat > 1:
            said.append(f"timed in group {row.speed.heat}")
        return "; ".join(said + row.warnings)

    overview = [
        [
            f"{e.number}. {e.row.label}",
            f"{e.row.bundle}, {e.row.size} px",
            e.device,
            _number(e.ms if e.row.speed else None),
            "a rival" if e.row.rival else e.row.standing,
            remarks(e),
        ]
        for e in listed
    ]
    made = [
        ReportTable(
            "Contenders", "", ["", "bundle", "device", "frame to event, paced (ms)", "standing", "remarks"], overview
        ),
        table(
            "Measured accuracy",
            "With 95% intervals. The logit error is against the FP32 reference.",
            ["data", "threshold", *METRICS, "logit shift", "logit deviation"],
            _accuracy,
        ),
        table(
            "Measured accuracy with the prefilter",
            "Each case is replayed in the order of its files, and a skipped frame counts as not flagged.",
            ["skipped", *METRICS],
            lambda row: (
                [f"{a.skipped_share:.1%}", *_measured(a.with_prefilter)]
                if (a := row.accuracy) and a.with_prefilter
                else None
            ),
        ),
        table(
            "Published accuracy",
            "From Wang et al. (2019), for their trained float models on their private data. Nothing here measured it.",
            METRICS,
            lambda row: [_number(row.published.get(name), 4) for name in METRICS] if row.published else None,
        ),
        table(
            "Latency",
            f"{_SPREAD} From fewer than 100 frames, the 99th percentile is little more than the worst.",
            [
                "frame to event, paced",
                "engine, paced",
                "frame to event, back to back",
                "engine, back to back",
                "frames",
            ],
            _latency,
        ),
        table(
            "Stages",
            "Median milliseconds, paced. A rival has no prefilter, and stores nothing.",
            _STAGES,
            lambda row: [_number(row.speed.paced.stages_ms.get(name), 2) for name in _STAGES] if row.speed else None,
        ),
        table(
            "Throughput and costs",
            "Of the engine's process. Power, with the energy for a frame, is given where the device reports it.",
            ["frames a second", "start-up (s)", "memory (MB)", "GPU memory (MB)", "size (MB)", "paced", "back to back"],
            _costs,
        ),
    ]
    return [each for each in made if each.rows]


def _devices(runs: Sequence[Run]) -> ReportTable:
    rows = [
        [
            run.device.name,
            f"{run.device.cores} cores of {run.device.cpu}, {run.device.memory_gb} GB; GPU: {run.device.gpu or 'none'}",
            f"{run.device.power_mode or 'mode not reported'}; meter: {run.device.power_meter or 'none'}",
            f"{run.time[:10]}, at {run.fps:g} frames a second, on {run.timed_on}",
            ", ".join(f"{name} {version}" for name, version in run.device.versions.items()),
        ]
        for run in runs
    ]
    return ReportTable(
        "Devices",
        "Times from different runs are less comparable than those of one.",
        ["", "hardware", "power", "run", "versions"],
        rows,
    )


def _markdown(advice: str, plots: Sequence[str], shown: Sequence[ReportTable]) -> Iterator[str]:
    yield from ("# Latency against accuracy", "", escaped(advice), "")
    yield from (f"![Time against accuracy]({name})\n" for name in plots)
    for table in shown:
        yield f"## {table.title}\n\n{table.note}\n" if table.note else f"## {table.title}\n"
        yield from (*markdown_table(table.header, table.rows), "")


def _flat(value: Any, name: str = "") -> dict[str, Any]:
    if isinstance(value, dict):
        return {k: v for key, inner in value.items() for k, v in _flat(inner, f"{name}.{key}".lstrip(".")).items()}
    return {} if value is None else {name: "; ".join(value) if isinstance(value, list) else value}


def write_report(runs: Sequence[Run], needs: Needs, out: Path) -> dict[str, Any]:
    """Returns what the JSON holds. That is written first, since all the rest can be made from it."""
    listed = entries(runs)
    best, advice = recommend(listed, needs)
    groups = by_basis(listed)
    result = Results(runs=list(runs)).model_dump(mode="json") | {
        "recommendation": {
            "row": best and best.number,
            "text": advice,
            "commands": best.row.commands if best else [],
            **vars(needs),
        },
        "pareto_front": {basis: [entry.number for entry in pareto_front(group)] for basis, group in groups.items()},
    }
    out.mkdir(parents=True, exist_ok=True)
    write_atomically(out / RESULTS, json.dumps(result, indent=1).encode())
    plots = {f"plot-{place}.png": plot(group) for place, group in enumerate(groups.values(), 1)}
    shown = [*tables(listed), _devices(runs)]
    flat = [{"row": e.number, "device": e.device} | _flat(e.row.model_dump()) for e in listed]
    files = plots | {
        "bench.html": render("hanet.benchmarks", "bench.html", advice=advice, chosen=best, plots=plots, tables=shown),
        "bench.md": "\n".join(_markdown(advice, list(plots), shown)).encode(errors="replace"),
        "bench.csv": csv_bytes(list(dict.fromkeys(name for row in flat for name in row)), flat),
    }
    for name, content in files.items():
        write_atomically(out / name, content)
    return result
