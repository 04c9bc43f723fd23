"""The report of one or several runs, as HTML, Markdown, CSV and JSON."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..edge.core.errors import listing
from ..edge.core.files import write_atomically
from ..edge.rendering.markdown import escaped, markdown_table
from ..edge.rendering.pages import render
from ..edge.rendering.spreadsheets import csv_bytes
from ..evaluation.metrics import Estimate
from .choice import Needs, NumberedRow, auc_lost, by_basis, entries, pareto_front, recommend
from .paper import METRICS
from .plot import plot
from .results import RESULTS, Latency, Results, Row, Run

_OVERVIEW = (
    "Times are paced medians. Headroom is the deadline over the 99th percentile. AUC is lost against the best row on "
    "the same frames."
)
_NOTES = {
    "Measured accuracy": "With 95% intervals. The logit error is against the FP32 reference.",
    "Measured accuracy with the prefilter": "Each case is replayed in the order of its files, and a skipped frame "
    "counts as not flagged.",
    "Published accuracy": "From Wang et al. (2019), for their trained float models on their private data. "
    "Nothing here measured it.",
    "Latency": "Milliseconds: median / 95th / 99th percentile / worst. From fewer than 100 frames, the 99th percentile "
    "is little more than the worst.",
    "Stages": "Median milliseconds, paced. A rival's engine runs in the same monitor as ours.",
    "Throughput and costs": "Of the engine's process. Power, with the energy for a frame, is given where the device "
    "reports it.",
}
"""By the title of each table of measurements, in their order."""


class ReportTable(NamedTuple):
    title: str
    note: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def _spread(latency: Latency) -> str:
    return " / ".join(f"{value:.1f}" for _, value in latency)


def _number(value: float | None, form: str = ".1f") -> str:
    return "" if value is None else format(value, form)


def _measured(metrics: Mapping[str, Estimate]) -> dict[str, str]:
    return {name: str(metrics.get(name, "")) for name in METRICS}


def _measurements(row: Row) -> dict[str, dict[str, str]]:
    """A row's cells, by their table and column."""
    cells = {}
    if found := row.accuracy:
        cells["Measured accuracy"] = {
            "data": found.data,
            "threshold": f"{found.threshold:.3g}",
            **_measured(found.metrics),
            "logit shift": _number(found.margin_shift, "+.2f"),
            "logit deviation": _number(found.margin_deviation, ".2f"),
        }
    if row.cascade:  # Its other figures are those of the engine alone.
        return cells
    if found and found.with_prefilter:
        skipped = {"skipped": f"{found.skipped_share:.1%}"}
        cells["Measured accuracy with the prefilter"] = skipped | _measured(found.with_prefilter)
    if row.published:
        cells["Published accuracy"] = {name: _number(row.published.get(name), ".4f") for name in METRICS}
    if speed := row.speed:
        paces = {"paced": speed.paced, "back to back": speed.back_to_back}
        cells["Latency"] = {
            f"{span}, {pace}": _spread(latency)
            for pace, timing in paces.items()
            for span, latency in (("frame to event", timing.event_ms), ("engine", timing.engine_ms))
        } | {"frames": str(speed.paced.frames)}
        cells["Stages"] = {name: _number(ms, ".2f") for name, ms in speed.paced.stages_ms.items()}
        cells["Throughput and costs"] = {
            "frames a second": f"{speed.frames_per_s:.1f}, in batches of {speed.batch}",
            "start-up (s)": _number(speed.startup_s),
            "memory (MB)": _number(speed.memory_mb, ".0f"),
            "GPU memory (MB)": _number(speed.gpu_memory_mb, ".0f"),
            "size (MB)": _number(row.engine_mb),
            **{pace: f"{t.watts:.1f} W, {t.joules_per_frame:.3g} J" if t.watts else "" for pace, t in paces.items()},
        }
    elif row.alone_ms:
        cells["Latency"] = {"engine, back to back": _spread(row.alone_ms)}
    return cells


def tables(listed: Sequence[NumberedRow]) -> list[ReportTable]:
    """A column or a table with nothing in it is left out."""
    front = {entry.number for group in by_basis(listed).values() for entry in pareto_front(group)}

    def remarks(entry: NumberedRow) -> str:
        row = entry.row
        said = [f"FAILED: {row.error}"] if row.error else []
        if entry.number in front:
            said.append("no row is both as fast and more accurate")
        if row.accuracy and row.accuracy.fitted_on:
            said.append("its accuracy is from frames that it was fitted to")
        if row.accuracy and row.accuracy.verdict == "fail":
            said += row.accuracy.reasons
        if cascade := row.cascade:
            said.append(
                f"a mean: {cascade.screen} takes {cascade.screen_ms:.1f} ms, and passes {cascade.scored_share:.0%}"
            )
        others = (e for e in listed if row.speed and e.row.speed and e.device == entry.device and e is not entry)
        if level := [e.number for e in others if not (e.faster_than(entry) or entry.faster_than(e))]:
            said.append(f"its time cannot be told from that of row {listing(level)}")
        if row.speed and row.speed.heat > 1:
            said.append(f"timed in group {row.speed.heat}")
        return "; ".join(said + row.warnings)

    overview = [
        [
            f"{e.number}. {e.row.label}",
            f"{e.row.bundle}, {e.row.size} px",
            e.device,
            _number(e.ms if e.row.speed else None),
            f"{e.headroom:.1f}x" if e.row.speed else "",
            _number(auc_lost(e, listed) if e.row.accuracy else None, ".3f"),
            *(_number(e.measured(name) if e.row.accuracy else None, ".3f") for name in ("sensitivity", "specificity")),
            "a rival" if e.row.rival else e.row.standing,
            remarks(e),
        ]
        for e in listed
    ]
    header = [
        "",
        "bundle",
        "device",
        "frame to event (ms)",
        "headroom",
        "AUC lost",
        "sensitivity",
        "specificity",
        "standing",
        "remarks",
    ]
    made = [ReportTable("Contenders", _OVERVIEW, header, overview)]
    measured = {f"{e.number}. {e.row.label}": _measurements(e.row) for e in listed}
    for title, note in _NOTES.items():
        rows = [{"": name} | cells[title] for name, cells in measured.items() if title in cells]
        header = [column for column in max(rows, key=len, default={}) if any(row.get(column) for row in rows)]
        made.append(ReportTable(title, note, header, [[row.get(column, "") for column in header] for row in rows]))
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


def _judged(entry: NumberedRow, listed: Sequence[NumberedRow]) -> dict[str, float | None]:
    return {
        "headroom": round(entry.headroom, 2) if entry.row.speed else None,
        "auc_lost": round(auc_lost(entry, listed), 5) if entry.row.accuracy else None,
    }


def write_report(runs: Sequence[Run], needs: Needs, out: Path) -> dict[str, Any]:
    """Returns what the JSON holds. That is written first, since all the rest can be made from it."""
    listed = entries(runs, needs.deadline_ms)
    best, advice = recommend(listed, needs)
    groups = by_basis(listed)
    result = Results(runs=list(runs)).model_dump(mode="json") | {
        "recommendation": {
            "row": best and best.number,
            "text": advice,
            "commands": best.row.commands if best else [],
            **vars(needs),
        },
        "comparison": [{"row": entry.number} | _judged(entry, listed) for entry in listed],
        "pareto_front": {basis: [entry.number for entry in pareto_front(group)] for basis, group in groups.items()},
    }
    out.mkdir(parents=True, exist_ok=True)
    write_atomically(out / RESULTS, json.dumps(result, indent=1).encode())
    plots = {f"plot-{place}.png": plot(group) for place, group in enumerate(groups.values(), 1)}
    shown = [*tables(listed), _devices(runs)]
    flat = [{"row": e.number, "device": e.device} | _flat(_judged(e, listed) | e.row.model_dump()) for e in listed]
    files = plots | {
        "bench.html": render("hanet.benchmarks", "bench.html", advice=advice, chosen=best, plots=plots, tables=shown),
        "bench.md": "\n".join(_markdown(advice, list(plots), shown)).encode(errors="replace"),
        "bench.csv": csv_bytes(list(dict.fromkeys(name for row in flat for name in row)), flat),
    }
    for name, content in files.items():
        write_atomically(out / name, content)
    return result
