"""The `hanet` command."""

from importlib import import_module
from importlib.metadata import version
from typing import Annotated

import typer

from ..edge.core.machine import forbid_core_dumps
from .command import GROUPS, app, shown_example

__all__ = ["app", "main"]

# Importing a module registers its commands.
_MODULES = (
    "demo doctor info train distil optimise bundles models gate deploy releases "
    "report bedside runs ward examinations bench"
)
for module in (*_MODULES.split(), *GROUPS):
    import_module(f".{module}", __package__)
for name, summary, example in (
    ("prefilter", "Skip frames that show nothing new.", "fit bundle a.mp4 b.mp4 c.mp4"),
    ("contractions", "Find contractions in recordings.", "detect detector.json exam.mp4 --out found"),
):
    app.add_typer(GROUPS[name], name=name, help=summary, epilog=shown_example(f"hanet {name} {example}"))


@app.callback(invoke_without_command=True, epilog=shown_example("hanet demo"))
def _root(show: Annotated[bool, typer.Option("--version", help="Show the version, and exit.")] = False) -> None:
    """From a HAnet checkpoint to real-time ulcer flags. A research and engineering tool, not a medical device."""
    if show:
        print(f"hanet-edge {version('hanet-edge')}")
        raise typer.Exit


def main() -> None:
    forbid_core_dumps()
    app(prog_name="hanet")
