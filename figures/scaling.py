"""How the gate's time and memory grow with the number of frames."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from hanet.edge import Bundle, HanetError
from hanet.edge.inference.engines import candidates
from hanet.evaluation.synthetic import write_labelled_set

_PER_CASE = 8


def _run(*arguments: object) -> tuple[float, float]:
    """The seconds and peak megabytes of one command."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "hanet.cli", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        raise HanetError(f"hanet {' '.join(command[3:])} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def scaling(bundle: Path, cases: int = 6) -> dict[str, Any]:
    """`verify` on synthetic frames, then on ten times as many. It runs on a copy, so the bundle gets no verdict."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(bundle, Path(scratch) / "bundle")
        for spec in candidates(Bundle(copy), next(candidates(Bundle(copy))).backend.name):
            _run("build", copy, "--backend", spec.backend.name, "--precision", spec.precision)
        sets = [
            write_labelled_set(Path(scratch) / str(count), 99, count, _PER_CASE, 320) for count in (cases, 10 * cases)
        ]
        (few_s, few_mb), (many_s, many_mb) = (_run("verify", copy, labels) for labels in sets)
    return {
        "frames": [cases * _PER_CASE, 10 * cases * _PER_CASE],
        "seconds": [round(few_s, 1), round(many_s, 1)],
        "megabytes": [round(few_mb), round(many_mb)],
        "time_ratio": round(many_s / few_s, 2),
        "memory_ratio": round(many_mb / few_mb, 2),
    }
