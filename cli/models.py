"""`hanet combine`, and how a command goes through the models of such a bundle."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from ..edge import Bundle, combine
from ..edge.bundle.folder import short_name
from .bundle_info import describe_bundle
from .command import command
from .options import NewFolder
from .terminal import Terminal


def each_model(
    terminal: Terminal, bundle: Bundle, job: Callable[[Bundle], dict[str, Any]], only: Iterable[Bundle] | None = None
) -> list[dict[str, Any]]:
    """Of several, each result has its model's `folder`."""
    if not bundle.models[1:]:
        return [job(bundle)]
    results = []
    for model in only or bundle.models:
        terminal.say(f"\n{short_name(model.path)}, which flags {' and '.join(model.manifest.classes.flagged)}", "bold")
        results.append({"folder": model.path.name} | job(model))
    return results


def as_result(results: list[dict[str, Any]], **whole: object) -> dict[str, Any]:
    return whole | {"models": results} if "folder" in results[0] else results[0]


@command("hanet combine ulcer-bundle bleeding-bundle --out both")
def combine_command(
    terminal: Terminal,
    bundles: Annotated[list[Path], Argument(metavar="BUNDLE...", help="Models that flag different classes.")],
    out: NewFolder,
) -> None:
    """Make one bundle of several models. Every frame then goes to them all, in one study."""
    whole, facts = combine(list(map(Bundle, bundles)), out), describe_bundle(out).facts
    rows = [
        {"folder": r["folder"], "model": own.title, "flags": own.classes.flagged, "standing": r["standing"]}
        for own, r in zip((each.manifest for each in whole.models), facts["models"], strict=True)
    ]
    terminal.table(list(rows[0]), [[out / r["folder"], r["model"], ", ".join(r["flags"]), r["standing"]] for r in rows])
    warnings = [*whole.warnings, *(f"{r['folder']}: {r['problem']}" for r in facts["models"] if r["problem"])]
    terminal.warn(warnings)
    terminal.say(f"Wrote {out}, unsigned. As a whole, on this machine: {facts['standing']}. See `hanet info {out}`.")
    terminal.result({"bundle": str(out), "standing": facts["standing"], "models": rows, "warnings": warnings})
