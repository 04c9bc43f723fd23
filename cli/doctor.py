"""`hanet doctor`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..benchmarks.device import describe_device
from ..benchmarks.probing import probe_backends
from ..edge import HanetError
from ..edge.backends import backend_names, get_backend
from ..edge.core import machine
from ..edge.core.files import refuse_foreign, write_atomically
from ..edge.inference.engines import gpu_problem
from .command import command
from .terminal import Terminal


def _examine(name: str) -> dict[str, Any]:
    try:
        backend = get_backend(name)
        problem, builds = backend.problem(), backend.build_problem() is None
        known = {"version": backend.version(), "precisions": backend.precisions()} if builds or not problem else {}
    except (ImportError, OSError) as error:  # Installed, but against another CUDA or Python.
        problem, builds, known = f"it does not load: {error}", False, {}
    return {"name": name, "usable": problem is None, "can_build": builds, "problem": problem, **known}


def _self_test(terminal: Terminal, backends: list[dict[str, Any]]) -> dict[str, Any]:
    rows = probe_backends([backend["name"] for backend in backends if backend["can_build"]], terminal)
    errors = ["" if row.get("error") is None else f"{row['error']:.1e}" for row in rows]
    costs = {"ms": "ms", "batch": "batch", "memory_mb": "MB", "gpu_memory_mb": "GPU MB", "paced_ms": "paced ms"}
    shown = [
        [r["backend"], r["precision"], r["result"], e, *(r.get(name) or "" for name in costs)]
        for r, e in zip(rows, errors, strict=True)
    ]
    terminal.table(["untrained model", "", "result", "error", *costs.values()], shown)
    terminal.warn(f"{row['backend']}: {row['cause']}" for row in rows if "cause" in row)
    gpu, failed = machine.gpu_name(), sum(row["result"] == "fail" for row in rows)
    gpu_unused = gpu and not any("ms" in row and get_backend(row["backend"]).processor() == gpu for row in rows)
    problem = machine.gpu_problem()
    conclusion = f"every engine that can run here matches the reference{'' if gpu else '; no GPU was found'}"
    if failed or gpu_unused:
        conclusion = f"{failed} of {len(rows)} engines failed" if failed else f"no backend can use the {gpu}"
    elif problem:
        conclusion = problem
    passed = not (failed or gpu_unused or problem)
    return {"device": describe_device().model_dump(), "engines": rows, "passed": passed, "conclusion": conclusion}


@command("hanet doctor --self-test")
def doctor(
    terminal: Terminal,
    test: Annotated[bool, Option("--self-test", help="Build, check and time a small engine of each kind.")] = False,
    out: Annotated[Path, Option(help="The self-test's file, for a bug report.")] = Path("hanet-self-test.json"),
) -> int:
    """Say which backends are usable, and what to install."""
    if test and (out.is_dir() or not os.access(out.parent, os.W_OK)):
        raise HanetError(f"{out} cannot be written: give --out a file in a folder that can")
    if test:
        refuse_foreign(out, b'"backends": [', "self-test")
    backends = [_examine(name) for name in backend_names()]
    terminal.say(f"CPU: {machine.cpu_name()}\nGPU: {machine.gpu_name() or machine.gpu_problem() or 'none found'}")
    for backend in backends:
        if backend["usable"]:
            terminal.say(
                f"{backend['name']:13} usable: {backend['version']}, in {', '.join(backend['precisions'])}", "green"
            )
        else:
            state = "builds, but cannot run" if backend["can_build"] else "not usable"
            terminal.say(f"{backend['name']:13} {state}: {backend['problem']}", "yellow")
    result: dict[str, Any] = {"cpu": machine.cpu_name(), "gpu": machine.gpu_name(), "backends": backends}
    result["gpu_problem"] = gpu_problem()
    terminal.warn(filter(None, [machine.gpu_name() and result["gpu_problem"]]))
    if test:
        result |= _self_test(terminal, backends)
        write_atomically(out, json.dumps(result, indent=1).replace(str(Path.home()) + "/", "~/").encode())
        terminal.say(f"{'PASS' if result['passed'] else 'FAIL'}: {result['conclusion']}. Wrote {out}.", "bold")
    terminal.result(result)
    return 0 if result.get("passed", True) else 1
