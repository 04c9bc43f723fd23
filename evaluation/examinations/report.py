"""An evaluation as HTML, CSV and JSON. The page shows patients' frames."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from ...edge import HanetError
from ...edge.core.errors import counted
from ...edge.core.files import make_folder, refuse_occupied, write_atomically
from ...edge.rendering.pages import new_plot, plot_png, render
from ...edge.rendering.spreadsheets import csv_bytes
from ...edge.study.events import explain
from ..metrics import Estimate
from .evaluate import Evaluation, Rows

RESULTS, PAGE = "evaluation.json", "evaluation.html"


def check_folder(out: Path) -> None:
    """An evaluation may replace an earlier one, and nothing else."""
    if not (out / RESULTS).is_file():
        refuse_occupied(out)
    elif not (out / RESULTS).read_bytes().startswith(b'{\n "evaluation": '):
        raise HanetError(f"{out / RESULTS} is not from an earlier evaluation: give --out another name")


def headline(summary: dict[str, Any]) -> list[str]:
    said = [
        f"Found {summary['lesions_found']} of {counted(summary['lesions'], 'lesion')} in "
        f"{counted(summary['examinations'], 'examination')}, over {summary['hours']:.3g} labelled hours.",
        f"{counted(summary['false_findings'], 'false finding')}: {summary['false_findings_per_hour']:.1f} an hour, and "
        f"{summary['false_findings_per_examination']:.1f} an examination.",
    ]
    if summary["lesions_found"]:
        median, longest = summary["median_delay_s"], summary["longest_delay_s"]
        said.append(f"The delay to a lesion's first flag has a median of {median:g} s, and is at most {longest:g} s.")
    if unjudged := summary["unjudged_findings"]:
        said.append(f"Not judged, since the labels do not call those frames normal: {counted(unjudged, 'finding')}.")
    if summary["unscored"] or summary["unfamiliar"]:
        said.append("Of {frames} frames, {unscored} got no score and {unfamiliar} were unfamiliar.".format(**summary))
    return said


def froc_plot(summary: dict[str, Any]) -> bytes:
    made_up = any(warning.startswith("synthetic") for warning in summary["warnings"])
    axes = new_plot("", "false findings an hour", "share of lesions found")
    axes.set_title(f"FROC on {summary['evaluation']}{' (synthetic)' if made_up else ''}", parse_math=False)
    rates = [point["false_findings_per_hour"].value for point in summary["froc"]]
    shares = [point["sensitivity"] for point in summary["froc"]]
    axes.plot(rates, [share.value for share in shares], label="every threshold, with no prefilter")
    if shares[0].low is not None:
        ends = [share.low for share in shares], [share.high for share in shares]
        axes.fill_between(rates, *ends, alpha=0.2, label=f"95% interval, over {counted(summary['cases'], 'case')}")
    point = summary["false_findings_per_hour"].value, summary["sensitivities"][0]["sensitivity"].value
    axes.plot(*point, "o", color="C3", clip_on=False, label=f"the threshold {summary['threshold']:.4g}")
    axes.set_xscale("symlog", linthresh=10)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlim=(0, None), ylim=(0, 1.02))
    return plot_png(axes)


def _table(rows: Rows) -> bytes:
    flat = [
        {
            name + suffix: cell
            for name, value in row.items()
            for suffix, cell in (
                zip(("", "_low", "_high"), asdict(value).values(), strict=True)
                if isinstance(value, Estimate)
                else [("", value)]
            )
        }
        for row in rows
    ]
    return csv_bytes(list(flat[0]) if flat else [], flat)


def write_evaluation(found: Evaluation, out: Path) -> dict[str, Any]:
    """Returns what the JSON holds."""
    summary = found.summary
    result: dict[str, Any] = to_jsonable_python(
        summary | {"by_examination": found.examinations, "by_lesion": found.lesions}
    )
    plot, explained = froc_plot(summary) if summary["froc"] else b"", list(map(explain, summary["warnings"]))
    tables = {name: getattr(found, name) for name in ("examinations", "lesions", "findings")}
    tables |= {name: summary[name] for name in ("sensitivities", "froc")}
    files = {
        RESULTS: json.dumps(result, indent=1).encode(),
        PAGE: render("hanet.evaluation", PAGE, found=found, plot=plot, said=headline(summary), explained=explained),
        **{f"{name}.csv": _table(rows) for name, rows in tables.items()},
        "froc.png": plot,
    }
    make_folder(out)
    for name, content in files.items():
        if content:
            write_atomically(out / name, content)
        else:
            (out / name).unlink(missing_ok=True)
    return result
