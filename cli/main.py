"""The `hanet` command."""

import typer

from . import bedside, bench, bundles, contractions, demo, deploy, doctor, gate, prefilter, runs, train
from .command import shown_example

app = typer.Typer(
    help="From a HAnet checkpoint to real-time ulcer flags. A research and engineering tool, not a medical device.",
    epilog=shown_example("hanet demo"),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
for module in (demo, doctor, train, bundles, gate, deploy, runs, bedside, bench):
    app.add_typer(module.app)
for name, module, summary, example in (
    ("prefilter", prefilter, "Skip frames that show nothing new.", "fit bundle a.mp4 b.mp4 c.mp4"),
    ("contractions", contractions, "Find contractions in recordings.", "detect detector.json exam.mp4 --out found"),
):
    epilog = shown_example(f"hanet {name} {example}")
    app.add_typer(module.app, name=name, help=summary, epilog=epilog, no_args_is_help=True)


def main() -> None:
    app(prog_name="hanet")
