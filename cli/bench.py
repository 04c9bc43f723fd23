"""`hanet bench`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..benchmarks.bench import BenchOptions, bench
from ..benchmarks.choice import Needs, entries
from ..benchmarks.report import tables, write_report
from ..benchmarks.results import read_runs
from ..benchmarks.sweep import Sweep, read_sizes
from ..edge import Bundle, HanetError, Reading, Source
from ..edge.core.errors import require
from ..edge.core.files import refuse_occupied
from ..evaluation.labels import read_labels
from ..export import ExportOptions
from .command import command
from .export_options import Export
from .options import Fps, Labels, NewFolder, listed
from .terminal import Terminal


@command("hanet bench bundle --data test.csv --out results")
def bench_command(
    terminal: Terminal,
    out: NewFolder,
    labels: Labels,
    export: Export,
    given: Annotated[list[Path] | None, Argument(metavar="BUNDLE...", help="With --merge, earlier results.")] = None,
    data: Annotated[Path | None, Option(metavar="DATA", help="Labelled frames to measure accuracy on.")] = None,
    paper: Annotated[bool, Option("--paper", help="Time the HAnet paper's five models, untrained.")] = False,
    merge: Annotated[bool, Option("--merge", help="Join results from several devices in one report.")] = False,
    rivals: Annotated[bool, Option("--rivals", help="Also PyTorch, stock onnxruntime, NNCF and trtexec.")] = False,
    calibration: Annotated[Path | None, Option(metavar="DATA", help="To calibrate rivals and --sizes on.")] = None,
    sizes: Annotated[
        list[str] | None, Option(help="Also the first BUNDLE, or a checkpoint, at these sizes: 128,224,320,480.")
    ] = None,
    tune: Annotated[Path | None, Option(metavar="DATA", help="To tune each of --sizes on, for --sensitivity.")] = None,
    baselines: Annotated[
        Path | None, Option(metavar="DATA", help="Also the paper's two hand-crafted methods, fitted on these frames.")
    ] = None,
    backend: Annotated[list[str] | None, Option(help="Only these; by default every usable one.")] = None,
    precision: Annotated[list[str] | None, Option(help="Only these; by default all that a bundle has.")] = None,
    frames: Annotated[int, Option(min=1, max=100_000, help="Timed for each row, at each pace.")] = 50,
    fps: Fps = 2.0,
    source: Annotated[str | None, Option(help="A recording to time on; by default a synthetic one.")] = None,
    sensitivity: Annotated[float, Option(help="That the recommended choice must reach.")] = Needs.sensitivity,
    specificity: Annotated[float, Option(help="That it must reach too.")] = Needs.specificity,
    deadline: Annotated[float | None, Option(metavar="MS", help="From frame to event; by default one period.")] = None,
    device_name: Annotated[str | None, Option(help="What the report calls this device.")] = None,
) -> int:
    """Measure latency against accuracy. It recommends a model, a precision and a device."""
    period = Reading(fps).period
    needs = Needs(sensitivity, 1000 * period if deadline is None and not merge else deadline, specificity)
    refuse_occupied(out)
    if not given and (merge or not paper):
        raise HanetError("give the results to merge" if merge else "give BUNDLE, or --paper, which needs none")
    if merge and (data or paper or rivals or baselines or backend or precision or source or sizes):
        raise HanetError(
            "--merge measures nothing, so of the options only --sensitivity, --specificity and --deadline apply"
        )
    if merge:
        runs = read_runs(given or [])
    else:
        if data and not given:
            raise HanetError(
                "the paper's models are untrained here, so --data cannot measure them: give trained bundles"
            )
        if data and rivals and not calibration:
            raise HanetError(
                "a rival's accuracy is fair only if it is calibrated on real frames: give --calibration DATA"
            )
        sides = read_sizes(listed(sizes))
        if sides and not given:
            raise HanetError("--sizes needs a checkpoint or a bundle to export")
        if not sides and (tune or export != ExportOptions()):
            raise HanetError("--tune and the export options go with --sizes: a bundle is measured as it is")
        if sides and data and not calibration and "int8" in (listed(precision) or ["int8"]):
            raise HanetError("INT8 at other sizes needs real frames: give --calibration DATA, or --precision fp32")
        if sides or not given:
            require("export")
        tuning = read_labels(tune, labels) if tune else None
        sweep = Sweep(given[0], sides, export, out / "bundles", tuning, sensitivity) if sides and given else None
        given = given[1:] if given and sweep and not (given[0] / "manifest.json").exists() else given
        options = BenchOptions(
            backends=[name.lower() for name in listed(backend)],
            precisions=[name.lower() for name in listed(precision)],
            frames=frames,
            fps=fps,
            source=Source(source) if source else None,
            data=read_labels(data, labels) if data else None,
            rivals=rivals,
            calibration=read_labels(calibration, labels) if calibration else None,
            device_name=device_name,
            baselines=read_labels(baselines, labels) if baselines else None,
            sweep=sweep,
        )
        bundles = [Bundle(path) for path in {path.resolve(): path for path in given or []}.values()]
        if (rivals or baselines or paper) and any(each.models[1:] for each in bundles):
            raise HanetError("--rivals, --baselines and --paper compare single models: give the folder of each")
        out.mkdir(parents=True, exist_ok=True)  # Found wanting now, not after an hour of measuring.
        run = bench(bundles, options, terminal, paper_in=out / "bundles" if paper else None)
        runs = [run.model_copy(update={"deadline_ms": needs.deadline_ms})]
    result = write_report(runs, needs, out)
    _, _, header, rows = tables(entries(runs, needs.deadline_ms))[0]
    shown = [place for place in (0, 3, 4, 5, 8) if any(row[place] for row in rows)]
    terminal.table([header[place] for place in shown], [[row[place] for place in shown] for row in rows])
    for name, *_, remarks in (row for row in rows if row[-1]):
        terminal.say(f"Row {name.partition('.')[0]}: {remarks}.")
    terminal.say(f"{result['recommendation']['text']}\nReport: {out / 'bench.html'}")
    terminal.result(result)
    return 0 if any(row.speed for run in runs for row in run.rows) else 1
