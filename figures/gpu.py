"""Every GPU figure of the manual in one run, with untrained networks and synthetic frames."""

import json
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from hanet.benchmarks.bench import BenchOptions, bench
from hanet.benchmarks.choice import Needs
from hanet.benchmarks.report import write_report
from hanet.benchmarks.rivals import COMPILED, EAGER
from hanet.calibration.int8 import calibrate
from hanet.calibration.sampling import MIN_FRAMES
from hanet.edge.backends import backend_names, get_backend
from hanet.edge.bundle.manifest import Precision
from hanet.edge.core import machine
from hanet.edge.core.files import refuse_occupied
from hanet.edge.core.progress import SILENT
from hanet.evaluation.labels import read_labels
from hanet.evaluation.synthetic import write_labelled_set
from hanet.export import ExportOptions
from hanet.export.exporter import export_untrained

from .pipeline import scan_rate

_RIVALS: tuple[tuple[str, Precision], ...] = (EAGER, "fp32"), (COMPILED, "fp32")


def gpu(out: Annotated[Path, Option()], arch: str = "hanet34", size: int = 480, frames: int = 100) -> dict[str, Any]:
    """PyTorch, `torch.compile` and each of our backends that runs on the GPU; with no GPU, those on the CPU."""
    refuse_occupied(out)
    began, processor = time.perf_counter(), machine.gpu_name() or machine.cpu_name()
    backends = [b.name for b in map(get_backend, backend_names()) if not b.problem() and b.processor() == processor]
    bundle = export_untrained(arch, out / arch, ExportOptions(size=size)).bundle
    calibrate(bundle, read_labels(write_labelled_set(out / "frames", 1, 12, 3, size)), frames=MIN_FRAMES)
    options = BenchOptions(backends, frames=frames, fps=50, rivals=True, which_rivals=_RIVALS)
    run = bench([bundle], options, SILENT)
    write_report([run], Needs(), out)
    timed = [(row, row.speed) for row in run.rows if row.speed]
    rows = {
        row.label: {
            "frame_to_event_ms": speed.paced.event_ms.p50,
            "engine_ms": speed.paced.engine_ms.p50,
            "frames_per_s": speed.frames_per_s,
            "watts": speed.back_to_back.watts,
            "joules_per_frame": speed.back_to_back.joules_per_frame,
        }
        for row, speed in timed
    }
    result: dict[str, Any] = {"rows": rows, "failed": {row.label: row.error for row in run.rows if row.error}}
    if ours := [(speed.frames_per_s, row.backend, row.precision) for row, speed in timed if not row.rival]:
        rate, backend, precision = max(ours)
        scan = scan_rate(bundle.path, precision, frames=round(4 * rate) + 8, rounds=1, backend=backend)
        result["scan"] = {"engine": f"{backend} {precision.upper()}", **scan}
    result |= {"synthetic": True, "processor": processor, "seconds": round(time.perf_counter() - began)}
    (out / "gpu.json").write_text(json.dumps(result, indent=1))
    return result
