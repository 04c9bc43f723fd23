"""`hanet demo` and `hanet synthetic`: the tools at work on the built-in synthetic study."""

import itertools
from pathlib import Path
from typing import Annotated

from typer import Option

from ..calibration import deploy
from ..calibration.prefilter import fit_prefilter
from ..edge import FrameEvent, Monitor, Reading, Source, Study
from ..edge.core.errors import counted, require
from ..edge.core.files import refuse_occupied, staged_folder
from ..edge.report.writing import write_report
from ..evaluation.examinations.cache import ScoreCache, ScoringPlan
from ..evaluation.examinations.evaluate import evaluate
from ..evaluation.examinations.gate import verify_recordings
from ..evaluation.examinations.lesions import read_examinations
from ..evaluation.examinations.report import write_evaluation
from ..evaluation.examinations.rows import LesionOptions
from ..evaluation.synthetic import SyntheticStudy, write_labelled_set, write_recordings
from ..training.demo_model import train_demo_model
from .command import command
from .deploy import show_deployment
from .examinations import show_evaluation
from .gate import show_verdict
from .options import NewFolder
from .prefilter import show_prefilter
from .runs import watch
from .terminal import Terminal

_SIZE = 128


def _unused_folder() -> Path:
    names = itertools.chain(["hanet-demo"], (f"hanet-demo-{number}" for number in itertools.count(2)))
    return next(Path(name) for name in names if not Path(name).exists())


@command("hanet demo --out demo")
def demo(
    terminal: Terminal, out: Annotated[Path | None, Option(help="A new folder; by default hanet-demo.")] = None
) -> int:
    """See it all work on a synthetic study, offline. It trains, deploys, streams, reports and evaluates."""
    out = out or _unused_folder()
    refuse_occupied(out)
    require("export")
    terminal.say("Everything in this demo is synthetic: it shows the tools, not how well ulcers are found.", "bold")
    labels = write_labelled_set(out / "synthetic-set", seed=2, cases=20, per_case=16, size=_SIZE)
    train_demo_model(out / "synthetic.safetensors", _SIZE, progress=terminal)
    done = deploy(out / "synthetic.safetensors", labels, out=out / "bundle", sensitivity=0.99, progress=terminal)
    show_deployment(terminal, done)

    held_out = SyntheticStudy(3, 800, size=_SIZE, ulcer_every=20)
    recordings = write_recordings(out, [*(SyntheticStudy(seed, 320, size=_SIZE) for seed in (1, 2)), held_out])
    show_prefilter(terminal, fit_prefilter(done.bundle, recordings, progress=terminal))
    (unseen := out / "unseen").mkdir()
    write_recordings(unseen, (SyntheticStudy(seed, 360, size=_SIZE, ulcer_every=28) for seed in (11, 12, 13)))
    exams = read_examinations(unseen / "ulcers.csv", done.bundle.manifest.classes, Reading(), LesionOptions())
    show_verdict(terminal, whole := verify_recordings(done.bundle, exams, ScoringPlan(), terminal))

    examination = SyntheticStudy(7, 72, size=_SIZE, ulcer_every=18, contraction_every=72)
    examination.write_video(video := out / "synthetic-examination.mp4")
    monitor = Monitor(
        done.bundle, Source(video), out / "study", realtime=True, title="Synthetic demo", progress=terminal
    )
    summary = watch(terminal, monitor, events_to_stdout=False)
    write_report(Study(out / "study"), page := out / "study" / "report.html")
    flags = {event.index for event in Study(out / "study").events() if isinstance(event, FrameEvent) and event.flagged}
    found = sum(not flags.isdisjoint(lesion) for lesion in examination.lesions)
    false_flags = len(flags.difference(*examination.lesions))
    ulcers = len(examination.lesions)
    terminal.say(
        f"Flagged {found} of the {ulcers} synthetic ulcers, with {counted(false_flags, 'false flag')}.\nReport: {page}",
        "bold",
    )

    evaluation = evaluate(ScoreCache(done.bundle, exams, ScoringPlan(), terminal), exams, terminal)
    write_evaluation(evaluation, out / "evaluation")
    show_evaluation(terminal, evaluation.summary, out / "evaluation")
    outcome = {"ulcers": ulcers, "ulcers_flagged": found, "false_flags": false_flags, "verdict": done.verdict}
    outcome["evaluation"] = str(out / "evaluation")
    terminal.result(
        {"synthetic": True, "out": str(out), "report": str(page), **outcome, "summary": summary.model_dump()}
    )
    return 0 if found == ulcers and done.verdict == whole.verdict == "pass" else 1


@command("hanet synthetic --out recordings --videos 3")
def synthetic(
    terminal: Terminal,
    out: NewFolder,
    videos: Annotated[int, Option(min=1, max=100)] = 10,
    frames: Annotated[int, Option(min=1, max=100_000, help="In each video.")] = 3000,
    size: Annotated[int, Option(min=64, max=1024, help="The side of a frame, rounded down to an even number.")] = 160,
    seed: Annotated[int, Option(min=0, help="Of the first video; the others count on.")] = 1,
) -> None:
    """Write synthetic recordings. Their ulcers and contractions are labelled."""
    with staged_folder(out, public=True) as folder:
        seeds = terminal.track(range(seed, seed + videos), "Writing synthetic videos", videos)
        written = write_recordings(folder, (SyntheticStudy(number, frames, size=size - size % 2) for number in seeds))
    terminal.say(f"Wrote {videos} synthetic videos, ulcers.csv and contractions.csv to {out}.")
    terminal.result({"synthetic": True, "videos": [str(out / video.name) for video in written]})
