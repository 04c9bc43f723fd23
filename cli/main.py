"""The `hanet` command."""

import typer

from . import bedside, bench, bundles, contractions, demo, deploy, doctor, gate, prefilter, runs, train

app = typer.Typer(
    help="From a HAnet checkpoint to real-time ulcer flags. A research and engineering tool, not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
for module in (demo, doctor, train, bundles, gate, deploy, runs, bedside, bench):
    app.add_typer(module.app)
app.add_typer(prefilter.app, name="prefilter", help="Skip frames that show nothing new.", no_args_is_help=True)
app.add_typer(contractions.app, name="contractions", help="Find contractions in recordings.", no_args_is_help=True)


def main() -> None:
    app(prog_name="hanet")
