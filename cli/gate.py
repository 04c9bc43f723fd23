"""`hanet data`, `tune` and `verify`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from pydantic_core import to_jsonable_python
from typer import Argument, Option

from ..calibration.alarm import AlarmTuning, check_alarm_input, tune_alarm
from ..calibration.threshold import DEFAULT_SENSITIVITY, Tuning, tune
from ..edge import Bundle, HanetError
from ..edge.bundle.model import Classes
from ..edge.core.errors import counted, listing
from ..edge.pipeline.plan import resolve_plan
from ..evaluation.examinations.cache import ScoreCache, ScoringPlan
from ..evaluation.examinations.lesions import read_examinations
from ..evaluation.examinations.rows import LesionOptions
from ..evaluation.gate import WORST_FIRST
from ..evaluation.labels import read_labels
from ..evaluation.metrics import Estimate
from ..evaluation.record_folder import record_folder
from ..evaluation.verification import Verification
from ..release.gate import Gate, read_gates
from ..release.record import write_record
from ..release.trial import RECORDS
from .command import command
from .models import as_result, each_model
from .options import BundlePath, Criteria, DataPath, Labels, Lesions, Records, Scoring, Threshold
from .terminal import Terminal, thresholds_in_words

_MOST_CASES = 30
_COLOURS = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}


@command("hanet data labels.csv")
def data_command(terminal: Terminal, data: DataPath, labels: Labels) -> int:
    """Show what was understood of a labelled set. The images need not be there."""
    read = read_labels(data, labels)
    described = read.describe()
    counts = "The set has {ulcer} ulcer and {normal} normal frames. Frames with other labels, never measured: {other}."
    terminal.say(counts.format(**read.counts()))
    if read.columns:
        terminal.say("Columns: " + "; ".join(f"{role} from {name}" for role, name in read.columns.items()))
    for note in read.notes:
        terminal.say(note)
    terminal.table(["label", "counts as", "frames"], [row.values() for row in described["labels"]])
    cases = [[case, *counts.values()] for case, counts in described["cases"].items()]
    if cases:
        terminal.table(["case", "ulcer", "normal", "other"], cases[:_MOST_CASES])
    terminal.say(f"It names {counted(len(cases), 'case')}.{' --json lists them all.' if cases[_MOST_CASES:] else ''}")
    terminal.warn(
        f"{words} ({len(described[kind])}): {listing(described[kind], 3)}"
        for kind, words in (("missing", "some images are missing"), ("duplicates", "some images are repeated"))
        if described[kind]
    )
    if read.ignored_files:
        terminal.warn([f"files that are not images are left out: {read.ignored_files}"])
    for problem in described["problems"]:
        terminal.complain(f"{read.name} has {problem}")
    terminal.result(described)
    return HanetError.exit_status if described["problems"] else 0


def show_tuning(terminal: Terminal, tuning: Tuning, classes: Classes) -> None:
    terminal.say(
        f"The threshold is {tuning.threshold:.4g}, chosen on {tuning.counts['ulcer']} {classes.lesion} and "
        f"{tuning.counts['normal']} normal frames.\nIts sensitivity is {tuning.metrics['sensitivity']}.\n"
        f"Its specificity is {tuning.metrics['specificity']}, or {tuning.false_flags_per_hour:.0f} false flags an hour."
    )
    for name in classes.flagged if len(classes.flagged) > 1 else ():
        found = tuning.metrics[f"sensitivity, {name}"]
        terminal.say(f"Its sensitivity for {name} is {found}, from its own score of {tuning.thresholds[name]:.4g}.")
    terminal.warn(tuning.warnings)


def _show_alarm_tuning(terminal: Terminal, tuning: AlarmTuning) -> None:
    chosen = tuning.chosen
    rule = f"A flag takes {chosen.alarm}." if chosen.alarm else "No alarm rule is set, so one frame opens a finding."
    terminal.say(f"The threshold is {chosen.threshold:.4g}, chosen on {tuning.hours:.3g} hours. {rule}")
    points = {"with the rule": chosen, "a threshold alone": tuning.without_alarm} if chosen.alarm else {"": chosen}
    rows = [
        [
            name,
            f"{p.threshold:.4g}",
            f"{p.lesions_found} of {tuning.lesions}",
            f"{p.false_findings_per_hour:.1f}",
            f"{p.mean_delay_s:.2f}",
        ]
        for name, p in points.items()
    ]
    terminal.table(["", "threshold", "lesions found", "false findings an hour", "mean delay (s)"], rows)
    if tuning.lost:
        terminal.say(
            f"It loses {counted(len(tuning.lost), 'lesion')}: {tuning.short_lost} under 3 frames long, and "
            f"{tuning.lost_to_alarm} that this threshold finds with no rule.\nLost: {listing(tuning.lost, 3)}"
        )
    terminal.warn(tuning.warnings)
    terminal.say(
        "Next, pass the gate on other recordings: hanet verify BUNDLE RECORDINGS. Until then no alarm rule runs."
    )


def _refuse_recording_options(plan: ScoringPlan, lesions: LesionOptions) -> None:
    given = vars(plan.reading) | vars(plan) | vars(lesions)
    named = [name for name, value in given.items() if value not in (None, False, "auto")]
    if unused := [f"--{name.replace('_', '-')}" for name in named if name not in ("reading", "fps", "crop", "labels")]:
        raise HanetError(
            f"leave out {' and '.join(unused)}: on frames, the threshold is chosen on the FP32 reference, and holds "
            "for every engine. To tune on whole recordings instead, add --false-findings-per-hour"
        )


@command("hanet tune bundle val.csv --sensitivity 0.9")
def tune_command(
    terminal: Terminal,
    bundle: BundlePath,
    data: DataPath,
    plan: Scoring,
    lesions: Lesions,
    sensitivity: Annotated[float | None, Option(help="The share of lesion frames to find: 0.9 by default.")] = None,
    false_findings_per_hour: Annotated[
        float | None, Option(help="Tune on recordings instead, for at most so many. DATA is as for `evaluate`.")
    ] = None,
    alarm_rule: Annotated[
        bool, Option(help="On recordings: let a flag take several frames, if that is better.")
    ] = True,
) -> None:
    """Choose the flag threshold. It is for a sensitivity on frames, or a rate of false findings on recordings."""
    opened, reading = Bundle(bundle), plan.reading
    if false_findings_per_hour is not None:
        if sensitivity is not None:
            raise HanetError("give --sensitivity or --false-findings-per-hour: one threshold cannot be set by both")
        exams = read_examinations(data, opened.manifest.classes, reading, lesions)
        check_alarm_input(false_findings_per_hour, opened)
        cache = ScoreCache(opened, exams, plan, terminal, purpose="Tuning")
        alarms = tune_alarm(cache, exams, false_findings_per_hour, terminal, alarm=alarm_rule)
        terminal.warn(opened.manifest.warnings)
        terminal.say("\n".join(exams.notes))
        _show_alarm_tuning(terminal, alarms)
        facts = to_jsonable_python(alarms) | {"notes": exams.notes, "synthetic": opened.manifest.synthetic}
        terminal.result(facts.pop("chosen") | facts)
        return
    _refuse_recording_options(plan, lesions)
    wanted, frames = DEFAULT_SENSITIVITY if sensitivity is None else sensitivity, read_labels(data, lesions.labels)
    tuning = tune(opened, frames, sensitivity=wanted, fps=reading.fps, crop=reading.crop, progress=terminal)
    terminal.warn(opened.manifest.warnings)
    show_tuning(terminal, tuning, opened.manifest.classes)
    reached = {name: tuning.metrics[name].value for name in ("sensitivity", "specificity")}
    terminal.result(asdict(tuning) | reached | {"synthetic": opened.manifest.synthetic})


def show_comparison(terminal: Terminal, gate: Verification) -> None:
    comparison, losses = gate.comparison, gate.comparison.losses
    rows = [
        [name, Estimate(before.value), Estimate(comparison.engine[name].value), comparison.difference[name]]
        for name, before in comparison.reference.items()
    ]
    terminal.table(["", "reference", gate.scores or gate.subject, "difference (95% interval)"], rows)
    terminal.say(
        f"The {'program' if gate.scores else 'engine'} loses {losses.ulcers_lost} of the reference's "
        f"{losses.reference_found} {gate.frames.classes.lesion} frames, and gains {losses.ulcers_gained}.\n"
        f"It adds {counted(losses.false_flags_added, 'false flag')}, and removes "
        f"{losses.false_flags_removed}. The largest change of a score is {losses.largest_score_change:.3f}.\n"
        f"The intervals are over {comparison.intervals_over}."
    )
    for name, difference in comparison.non_inferiority.items():
        terminal.say(f"Against the labels, the {name} changes by {difference:+.4f}.")
    if gate.findings and gate.findings.lost:
        terminal.say(f"Lesions lost: {listing(gate.findings.lost, 20)}")
    if lost := gate.lost():
        terminal.say(f"Lost: {listing([gate.frames.origin(place)[0] for place in lost], 20)}")


def show_verdict(terminal: Terminal, gate: Verification) -> None:
    device = "" if gate.scores else f" on {gate.record.processor}"
    where = f"{gate.subject}{device}, at {thresholds_in_words(gate.plan.threshold, gate.plan.thresholds)}"
    if gate.spec.bundle.manifest.synthetic:
        where += " (synthetic model)"
    loosened = [f"The criteria were loosened: {each}." for each in gate.spec.bundle.manifest.loosened]
    lines = [*gate.statement, *loosened, *gate.comparison.reasons]
    terminal.say(f"{gate.verdict.upper()}: {where}" + "".join(f"\n  {line}" for line in lines), _COLOURS[gate.verdict])
    terminal.warn(gate.warnings)


def _earlier_verdict(model: Bundle, asked: ScoringPlan) -> str:
    try:
        plan = resolve_plan(model, backend=asked.backend, precision=asked.precision, reading=asked.reading, build=False)
    except HanetError:
        return "fail"
    return {"verified": "pass", "unverified": "inconclusive"}.get(plan.standing, "fail")


@command("hanet verify bundle test.csv")
def verify_command(
    terminal: Terminal,
    bundle: BundlePath,
    data: Annotated[Path, Argument(help="Labelled frames, or recordings as for `evaluate`.")],
    scoring: Scoring,
    lesions: Lesions,
    limits: Criteria,
    threshold: Threshold = None,
    records: Records = None,
    against: Annotated[
        Path | None, Option(metavar="BUNDLE", help="Another network that it must not fall behind.")
    ] = None,
    prefilter: Annotated[bool, Option(help="Judge the bundle's prefilter and screen too.")] = True,
    scores: Annotated[Path | None, Option(metavar="TABLE", help="Judge your own program's, by file and score.")] = None,
) -> int:
    """Judge what will run by the criteria: the release gate. `auto` verifies INT8 if the bundle has it."""
    if (opened := Bundle(bundle)).installed:
        bundle, records = opened.path, records or opened.whole.path.resolve().parents[1] / RECORDS
    folder = record_folder(bundle, records)
    asked = Gate(data, scoring, lesions, limits, threshold, Bundle(against) if against else None, prefilter, scores)
    read = read_gates(opened, [asked], terminal)

    def judge(model: Bundle) -> dict[str, Any]:
        show_comparison(terminal, gate := asked.judge(model, read[model.path.name][1], terminal))
        show_verdict(terminal, gate)
        record = write_record(model, [gate], folder)
        terminal.say(f"Release record: {record['record_html']}")
        return gate.describe() | {key: record[key] for key in ("synthetic", "record_html", "record_json", "record_csv")}

    results = each_model(terminal, opened, judge, [model for model in opened.models if model.path.name in read])
    verdicts = {each.get("folder"): each["verdict"] for each in results}
    for model in (model for model in opened.models if model.path.name not in read):
        verdicts[model.path.name] = _earlier_verdict(model, scoring)
        terminal.say(f"{data.name} has no lesions for {model.path}, so it was not judged now.")
    verdict = min(verdicts.values(), key=WORST_FIRST.index)
    if opened.models[1:]:
        lacking = " and ".join(str(name) for name, own in verdicts.items() if own != "pass")
        said = f"is not verified: {lacking} has not passed" if lacking else "is verified: every model has passed"
        unjudged = "How often one model flags another's lesions was not judged."
        terminal.say(f"\n{verdict.upper()}: {bundle} {said}.\n  {unjudged}", _COLOURS[verdict])
    terminal.result(as_result(results, verdict=verdict, verdicts=verdicts))
    return 0 if verdict == "pass" else 1
