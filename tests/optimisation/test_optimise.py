import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from tools import hanet, hanet_events, hanet_json, snapshot, some_frames, write_images

from hanet.edge import Bundle
from hanet.edge.core.progress import SILENT
from hanet.edge.inference import engines
from hanet.edge.pipeline.plan import resolve_plan
from hanet.optimisation import search, timing
from hanet.optimisation.search import Deadline, Search

real_rate = timing.scan_rate


@pytest.fixture(autouse=True)
def steady_rates(monkeypatch):
    def rate(plan, files):
        with plan.engine.open() as engine:
            return (1.2 if plan.screen else 1) / engines.frame_seconds(engine)

    monkeypatch.setattr(timing, "scan_rate", rate)


@pytest.fixture
def parts(sets):
    return [word for part, path in sets.items() for word in (f"--{part}", path)]


@pytest.fixture
def tuned(bundle, sets):
    hanet("tune", bundle.path, sets["tune"], "--sensitivity=0.99")
    return Bundle(bundle.path)


@pytest.fixture
def made_already(pruned, student, monkeypatch):
    """`prune` and `distil` have tests of their own."""
    monkeypatch.setattr(search, "_KEEPS", [0.7])
    monkeypatch.setattr(search, "_STUDENTS", [(0.7, 0.6)])
    monkeypatch.setattr(search, "_SMALLER", 5 / 6)
    monkeypatch.setattr("hanet.training.pruning.prune", lambda *given: shutil.copytree(pruned.path, given[3]))
    monkeypatch.setattr(
        "hanet.training.distillation.distil", lambda *given, most: shutil.copytree(student.path, given[3])
    )


@pytest.mark.long
def test_the_fastest_plan_that_would_do_goes_through_the_gate_once(tuned, parts, made_already, video, tmp_path):
    before, limits = snapshot(tuned.path), ["--max-auc-loss=0.2", "--max-ulcer-loss=0.2"]
    done = hanet_json("optimise", tuned.path, *parts, *limits, "--out", tmp_path / "fast")
    names = [each["name"] for each in done["candidates"]]
    assert names[:3] == ["the original, INT8", "the original, FP32", "pruned to 70%, INT8"]
    assert [name.partition(" and ")[2] for name in names[3:5]] == [
        "resized to 80 pixels, INT8",
        "distilled at 64 pixels, INT8",
    ]
    would_do = [each for each in done["candidates"] if not each["shortfalls"]]
    assert done["chosen"] == max(would_do, key=lambda each: each["frames_per_s"])["name"]
    (verdict,) = (fast := Bundle(tmp_path / "fast")).manifest.verdicts
    assert (verdict.verdict, verdict.against, verdict.criteria.auc_against) == (
        "pass",
        tuned.manifest.model_sha256,
        0.2,
    )
    assert (done["record"]["bundle"], Path(done["plot"]).read_bytes()[1:4]) == ("fast", b"PNG")
    start = hanet_events("scan", fast.path, video, "--require-verified", "--out", tmp_path / "study")[0]
    assert (start["precision"], start["model"].startswith("pruned")) == ("int8", bool(fast.manifest.network.pruned))
    assert snapshot(tuned.path) == before


def test_with_no_time_it_tries_the_precisions_alone(tuned, parts, tmp_path):
    done = hanet_json("optimise", tuned.path, *parts, "--minutes=0", "--out", tmp_path / "fast")
    assert (done["verdict"], done["chosen"], len(done["candidates"])) == ("pass", "the original, INT8", 2)
    assert done["left_out"][0] == "pruned to 50%: the time was up"
    assert resolve_plan(Bundle(tmp_path / "fast")).standing == "verified"


def test_stricter_criteria_hold_for_a_signed_bundle_too(tuned, parts, keys, tmp_path):
    hanet("sign", tuned.path, "--key", keys / "release.key")
    hanet("optimise", tuned.path, *parts, "--minutes=0", "--min-specificity=0.6", "--out", tmp_path / "fast")
    assert [each.criteria.min_specificity for each in Bundle(tmp_path / "fast").manifest.verdicts] == [0.6]


def test_if_nothing_passes_the_original_stays(tuned, parts, sets, tmp_path):
    """Half of the gate's normal frames are called lesions here."""
    text = sets["verify"].read_text().replace("frames/", f"{sets['verify'].parent}/frames/")
    (labels := tmp_path / "labels.csv").write_text(text.replace(",normal,", ",ulcer,", 32))
    said = hanet(
        "optimise", tuned.path, *parts[:-1], labels, "--minutes=0", "--out", tmp_path / "fast", status=1
    ).stdout
    assert ("FAIL" in said, "the original stays" in said) == (True, True)
    assert Bundle(tmp_path / "fast").manifest == tuned.manifest
    assert [verdict.verdict for verdict in Bundle(tmp_path / "fast-records" / "candidate").manifest.verdicts] == [
        "fail"
    ]


def test_the_gates_frames_never_choose_and_nothing_is_loosened_unasked(tuned, parts, sets, tmp_path):
    command = "optimise", tuned.path, *parts, "--out", tmp_path / "fast"
    assert "were used to choose" in hanet(*command, "--tune", sets["verify"], status=2).stderr
    assert "were used to calibrate" in hanet(*command, "--calibration", sets["verify"], status=2).stderr
    assert "frames cannot show" in hanet(*command, "--max-false-findings-per-hour=9", status=2).stderr
    tuned.store_criteria(tuned.manifest.criteria_in_force)
    assert "--loosen-criteria" in hanet(*command, "--max-auc-loss=0.02", status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["bundle"]


@pytest.mark.parametrize(
    ("smallest", "sizes"), [(128, [192, 160, 128]), (192, [192, 160]), (224, [192, 224]), (999, [192, 224, 224])]
)
def test_students_get_faster_while_they_would_do_and_slower_while_they_would_not(smallest, sizes, monkeypatch):
    base = SimpleNamespace(manifest=SimpleNamespace(preprocessing=SimpleNamespace(size=224)))
    found, tried = Search(base, None, None, None, None, Deadline(SILENT, 9), _pruned={0.5: None, 0.25: None}), []
    monkeypatch.setattr(found, "_try", lambda how, make: tried.append(make.args[1]) or tried[-1] >= smallest)
    found._students(1)
    assert tried == sizes
    found._students(0.25 * (160 / 224) ** 2)
    assert tried == [*sizes, 128]


def test_a_job_ends_at_its_first_step_after_the_time_is_up(monkeypatch):
    clock, done = SimpleNamespace(monotonic=lambda: 25 * len(done)), []
    monkeypatch.setattr(search, "time", clock)
    with pytest.raises(search._TimeIsUpError):
        done.extend(Deadline(SILENT, 1).track(range(9), ""))
    assert done == [0, 1, 2]


def test_a_rate_is_that_of_a_whole_scan(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "_MOST", 40)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=iter(range(0, 99, 2)).__next__))
    assert real_rate(resolve_plan(bundle), list(write_images(tmp_path / "frames", some_frames(3)).iterdir())) == 0.5
