"""Every GPU figure of the manual in one run, with untrained networks and synthetic frames."""

import json
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..calibration.int8 import calibrate
from ..calibration.sampling import MIN_FRAMES
from ..edge.backends import backend_names, get_backend
from ..edge.core import machine
from ..edge.core.files import refuse_occupied
from ..edge.core.progress import SILENT
from ..evaluation.labels import read_labels
from ..evaluation.synthetic import write_labelled_set
from ..export import ExportOptions
from ..export.exporter import export_untrained
from .bench import Plan, bench
from .choice import Needs
from .pipeline import scan_rate
from .report import write_report
from .rivals import COMPILED, EAGER


def gpu(out: Annotated[Path, Option()], arch: str = "hanet34", size: int = 480, frames: int = 100) -> dict[str, Any]:
    """PyTorch, `torch.compile` and each of our backends that runs on the GPU; with no GPU, those on the CPU."""
    refuse_occupied(out)
    began, processor = time.perf_counter(), machine.gpu_name() or machine.cpu_name()
    backends = [b.name for b in map(get_backend, backend_names()) if not b.problem() and b.processor() == processor]
    bundle = export_untrained(arch, out / arch, ExportOptions(size=size)).bundle
    calibrate(bundle, read_labels(write_labelled_set(out / "frames", 1, 12, 3, size)), frames=MIN_FRAMES)
    plan = Plan(backends, frames=frames, fps=50, rivals=True, which_rivals=((EAGER, "fp32"), (COMPILED, "fp32")))
    run = bench([bundle], plan, SILENT)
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
