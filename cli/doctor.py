"""`hanet doctor`."""

from typing import Any

import typer

from ..edge import machine
from ..edge.backends import backend_names, get_backend
from .command import command
from .terminal import Terminal

app = typer.Typer()


def _examine(name: str) -> dict[str, Any]:
    try:
        backend = get_backend(name)
        problem, builds = backend.problem(), backend.build_problem() is None
        known = {"version": backend.version(), "precisions": backend.precisions()} if builds or not problem else {}
    except (ImportError, OSError) as error:  # Installed, but against another CUDA or Python.
        problem, builds, known = f"it does not load: {error}", False, {}
    return {"name": name, "usable": problem is None, "can_build": builds, "problem": problem, **known}


@command(app, "doctor")
def doctor(terminal: Terminal) -> None:
    """Say of each backend that it is usable, or why not and what to install."""
    backends = [_examine(name) for name in backend_names()]
    terminal.say(f"CPU: {machine.cpu_name()}\nGPU: {machine.gpu_name() or 'none found'}")
    for backend in backends:
        if backend["usable"]:
            terminal.say(
                f"{backend['name']:13} usable: {backend['version']}, in {', '.join(backend['precisions'])}", "green"
            )
        else:
            state = "builds, but cannot run" if backend["can_build"] else "not usable"
            terminal.say(f"{backend['name']:13} {state}: {backend['problem']}", "yellow")
    terminal.result({"cpu": machine.cpu_name(), "gpu": machine.gpu_name(), "backends": backends})
