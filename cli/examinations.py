"""`hanet evaluate` and `hanet compare`."""

from pathlib import Path
from typing import Annotated, Any

from pydantic_core import to_jsonable_python
from typer import Argument, Option

from ..calibration.threshold import DEFAULT_SENSITIVITY, check_sensitivity
from ..edge import Bundle
from ..edge.bundle.folder import check_threshold
from ..edge.core.errors import counted, listing
from ..edge.core.files import refuse_occupied
from ..evaluation.candidates import compare_on_frames, compare_on_recordings, write_comparison
from ..evaluation.examinations.cache import ScoreCache
from ..evaluation.examinations.evaluate import evaluate
from ..evaluation.examinations.lesions import read_examinations
from ..evaluation.examinations.report import PAGE, check_folder, headline, write_evaluation
from ..evaluation.examinations.rows import names_recordings
from ..evaluation.labels import read_labels
from .command import command
from .models import as_result, each_model
from .options import BundlePath, Lesions, Scoring, Sensitivity, Threshold
from .runs import INCOMPLETE
from .terminal import Terminal


def _conclude(terminal: Terminal, conclusion: str, created: str, data_sha256: str) -> None:
    terminal.say(conclusion, "bold")
    terminal.say(f"Recorded on {created[:10]}, from data with the hash {data_sha256[:16]}.")


def show_evaluation(terminal: Terminal, summary: dict[str, Any], out: Path) -> None:
    what = f"{summary['bundle']} on {summary['evaluation']}: {summary['engine']}"
    rule = f" on {summary['alarm']}" if summary["alarm"] else ""
    terminal.say(f"{what}, at the threshold {summary['threshold']:.4g}{rule}.")
    rows = [[row["group"], row["found"], row["of"], f"{row['sensitivity']:.3f}"] for row in summary["sensitivities"]]
    terminal.table(["", "found", "of", "sensitivity (95% interval)"], rows)
    terminal.say("\n".join([*summary["notes"], *headline(summary)]))
    terminal.warn(summary["warnings"])
    _conclude(terminal, summary["conclusion"], summary["created"], summary["data_sha256"])
    terminal.say(f"Evaluation: {out / PAGE}")


@command("hanet evaluate bundle lesions.csv --out evaluation")
def evaluate_command(
    terminal: Terminal,
    bundle: BundlePath,
    table: Annotated[Path, Argument(metavar="LABELS", help="A table of recording, first frame, last frame and label.")],
    out: Annotated[Path, Option(help="A new folder, or that of an earlier evaluation.")],
    plan: Scoring,
    lesions: Lesions,
    threshold: Threshold = None,
    prefilter: Annotated[bool, Option(help="Skip what the bundle's fitted prefilter allows.")] = True,
) -> int:
    """Count lesions found and false findings, on whole recordings."""
    opened = Bundle(bundle)
    check_threshold(threshold, opened)

    def evaluated(model: Bundle) -> dict[str, Any]:
        folder = out if model is opened else out / model.path.name
        check_folder(folder)
        exams = read_examinations(table, model.manifest.classes, plan.reading, lesions)
        cache = ScoreCache(model, exams, plan, terminal, purpose="An evaluation")
        found = evaluate(cache, exams, terminal, threshold, prefilter=prefilter)
        result = write_evaluation(found, folder)
        show_evaluation(terminal, found.summary, folder)
        return result

    results = each_model(terminal, opened, evaluated)
    complete, false = all(each["complete"] for each in results), sum(each["false_findings"] for each in results)
    if results[1:]:
        terminal.say(f"\nEach model has its own findings, so together they give {counted(false, 'false finding')}.")
    terminal.result(as_result(results, complete=complete, false_findings=false))
    return 0 if complete else INCOMPLETE


@command("hanet compare bundle new-bundle test.csv --out comparison")
def compare_command(
    terminal: Terminal,
    a: Annotated[Path, Argument(metavar="A", help="A bundle.")],
    b: Annotated[Path, Argument(metavar="B", help="Another.")],
    data: Annotated[Path, Argument(metavar="DATA", help="Labelled frames, or the lesions of recordings.")],
    plan: Scoring,
    lesions: Lesions,
    sensitivity: Sensitivity = DEFAULT_SENSITIVITY,
    out: Annotated[Path | None, Option(help="A new folder, for a page that shows where they disagree.")] = None,
) -> None:
    """Compare two bundles on the same data, at the same sensitivity."""
    check_sensitivity(sensitivity)
    if out:
        refuse_occupied(out)
    bundles = [Bundle(a), Bundle(b)]
    if names_recordings(data, lesions.labels):
        exams = read_examinations(data, bundles[0].manifest.classes, plan.reading, lesions)
        found, pictures = compare_on_recordings(bundles, exams, sensitivity, plan, terminal)
    else:
        found, pictures = compare_on_frames(bundles, read_labels(data, lesions.labels), sensitivity, plan, terminal)
    rows = [["engine", *found.engines, ""], ["threshold", *(f"{value:.4g}" for value in found.thresholds), ""]]
    rows += [[name, *(f"{side:.3f}" for side in row.values())] for name, row in found.metrics.items()]
    terminal.say(
        f"A is {found.bundles[0]}, and B is {found.bundles[1]}. Both are at a sensitivity of {sensitivity:.1%}."
    )
    terminal.table(["", "A", "B", "B less A (95% interval)"], rows)
    for side in "ab":
        alone = [f"{row['file']} ({row['label']})" for row in found.disagreements if row["flagged_by"] == side]
        terminal.say(f"Only {side.upper()} flags {len(alone)}{': ' if alone else '.'}{listing(alone, 3)}")
    terminal.warn(found.warnings)
    _conclude(terminal, found.conclusion, found.created, found.data_sha256)
    if out:
        write_comparison(found, pictures, out)
        terminal.say(f"Comparison: {out / 'comparison.html'}")
    terminal.result(to_jsonable_python(found))
