import csv
import json
import os
import sys
from types import SimpleNamespace

import pynvml
import pytest
from tools import FakeClock, InlineWorker, ScriptedEngine, as_passed, hanet, hanet_json, some_frames, write_images

from hanet.benchmarks import monitoring, paper, power
from hanet.benchmarks.choice import Needs, by_basis, entries, in_doubt, pareto_front, recommend
from hanet.benchmarks.commands import plan_facts
from hanet.benchmarks.device import describe_device
from hanet.benchmarks.report import write_report
from hanet.benchmarks.results import Accuracy, Latency, Results, Row, Run, Speed, Timing
from hanet.edge import Bundle, Source, Study, choose_engine
from hanet.edge.bundle.criteria import Criteria
from hanet.edge.bundle.manifest import Used
from hanet.edge.pipeline import feed
from hanet.edge.pipeline.plan import resolve_plan
from hanet.edge.rendering.markdown import escaped
from hanet.edge.sources import images
from hanet.evaluation.metrics import Estimate

QUICK = "--frames", 2, "--fps", 50, "--deadline", 60_000
STAGES = ["decode", "prepare", "engine", "handover", "store"]
TRICKY = "=<b>$\\x$|*"


def row(
    ms,
    accuracy,
    sensitivity=0.95,
    slowest=None,
    fitted_on=False,
    frames="a",
    specificity=0.9,
    ulcers=500,
    auc=0.9,
    doubt=0,
    **facts,
):
    latency = Latency(p50=ms, p95=ms, p99=slowest or ms, worst=slowest or ms)
    timing = Timing(
        frames=9, engine_ms=latency, event_ms=latency, stages_ms={}, median_between_ms=(ms - doubt, ms + doubt)
    )
    speed = Speed(back_to_back=timing, paced=timing, frames_per_s=1, batch=1, startup_s=1, memory_mb=1)
    metrics = {
        "accuracy": Estimate(accuracy),
        "auc": Estimate(auc),
        "sensitivity": Estimate(sensitivity),
        "specificity": Estimate(specificity),
    }
    found = Accuracy(
        data=TRICKY,
        frames_sha256=frames,
        threshold=0.5,
        metrics=metrics,
        margin_shift=0,
        margin_deviation=0,
        fitted_on=fitted_on,
        ulcer_frames=ulcers,
    )
    usual = {
        "model": "HAnet",
        "bundle": TRICKY,
        "size": 480,
        "backend": "x",
        "precision": "int8",
        "standing": "verified",
    }
    return Row(**usual | {"speed": speed, "accuracy": found} | facts)


def run_of(*rows, name="board"):
    return Run(device=describe_device(name), fps=2, timed_on="", rows=list(rows))


def test_every_engine_is_measured_and_a_failing_one_ends_nothing(prefiltered, sets, tmp_path):
    (bundle := prefiltered).store_criteria(Criteria(), ["which voids the fixture's pass"])
    verdict = hanet_json("verify", bundle.path, sets["verify"], "--backend=openvino", "--precision=int8")
    built = hanet_json("build", bundle.path, "--backend=onnxruntime", "--precision=fp32")
    (bundle.path / built["file"]).write_bytes(b"junk")
    options = "--data", sets["verify"], "--backend=onnxruntime,openvino", "--sensitivity", 0.5, *QUICK
    result = hanet_json("bench", bundle.path, "--out", tmp_path / "out", *options)
    rows = {(row["backend"], row["precision"]): row for row in result["runs"][0]["rows"]}
    assert {key: bool(row["error"]) for key, row in rows.items() if not row["speed"]} == {("onnxruntime", "fp32"): True}
    ours = rows["openvino", "int8"]
    assert ours["accuracy"]["metrics"] == ours["accuracy"]["with_prefilter"] == verdict["engine"]
    assert (rows["openvino", "fp32"]["accuracy"]["margin_deviation"], ours["published"]) == (0, None)
    for timing in (ours["speed"]["paced"], ours["speed"]["back_to_back"]):
        assert list(timing["stages_ms"]) == STAGES
        assert (timing["watts"] is None) == (power.find_meter() is None or power.find_meter().gpu_only)
    assert ours["speed"]["back_to_back"]["frames"] == 2
    assert ours["speed"]["paced"]["frames"] in (2, 4, 6)  # It is timed again while another row is close.
    assert [key for key, row in rows.items() if row["standing"] == "verified"] == [("openvino", "int8")]
    assert "openvino INT8" in result["recommendation"]["text"]
    assert result["recommendation"]["commands"] == [
        f"hanet stream {bundle.path} SOURCE --out STUDY --backend openvino --precision int8 --fps 50 --no-prefilter"
    ]
    assert ours["accuracy"]["verdict"] == "pass"
    assert "Warning: synthetic model" in result["recommendation"]["text"]
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "plot-1.png",
        *(f"bench.{kind}" for kind in ("html", "md", "csv", "json")),
    }


def test_a_pass_with_another_crop_is_not_the_rows(float_bundle):
    passed = as_passed(float_bundle).manifest.verdicts[0]
    assert plan_facts(Bundle(float_bundle.path), [choose_engine(float_bundle)], 2, False)["standing"] == "verified"
    float_bundle.store_criteria(Criteria(), ["which voids that pass"])
    float_bundle.store_verdict(passed.model_copy(update={"crop": "2,2,92,92"}), Used())
    facts = plan_facts(Bundle(float_bundle.path), [choose_engine(float_bundle)], 2, False)
    assert (facts["standing"], facts["commands"][0].split()[1]) == ("unverified", "verify")


def test_a_row_that_fails_the_criteria_is_neither_verified_nor_recommended(float_bundle, sets, tmp_path):
    """Half of the normal frames are called lesions here."""
    lines = sets["verify"].read_text().splitlines()
    (labels := tmp_path / "labels.csv").write_text("\n".join(lines).replace(",normal,", ",ulcer,", 32))
    options = "--data", labels, "--root", sets["verify"].parent, "--backend=openvino", "--precision=fp32", *QUICK
    as_passed(float_bundle, backend="openvino")
    result = hanet_json("bench", float_bundle.path, *options, "--sensitivity=0.1", "--out", tmp_path / "out")
    (own,) = result["runs"][0]["rows"]
    assert (own["standing"], result["recommendation"]["row"]) == ("fails on this data", None)
    assert "below --min-sensitivity 0.8" in own["accuracy"]["reasons"][0]


def test_a_resized_row_is_recommended_only_if_it_meets_the_criteria():
    resized = row(10, 0.9, role="resized", standing="unverified")
    for verdict in ("pass", "inconclusive", "fail", None):
        own = resized.model_copy(update={"accuracy": resized.accuracy.model_copy(update={"verdict": verdict})})
        assert bool(recommend(entries([run_of(own)]), Needs())[0]) == (verdict == "pass")


def test_each_stage_is_charged_the_time_that_it_takes(float_bundle, tmp_path, monkeypatch):
    """On a clock that only the stages move, each by a different amount."""
    clock = FakeClock()

    def taking(seconds, function):
        def slow(*arguments):
            clock.time += seconds
            return function(*arguments)

        return slow

    worker = InlineWorker(ScriptedEngine(taking(0.008 + 0.016, lambda frame: -3)))
    worker.engine_s, worker.preparing_s, worker.pid = 0.008, 0, os.getpid()
    monkeypatch.setattr(monitoring, "Worker", lambda job: worker)
    monkeypatch.setattr(monitoring, "time", SimpleNamespace(perf_counter=clock.now, sleep=lambda seconds: None))
    for owner, name, seconds in (
        (images, "read_image", 0.001),
        (feed, "blank_reason", 0.002),
        (Study, "append", 0.032),
    ):
        monkeypatch.setattr(owner, name, taking(seconds, getattr(owner, name)))
    source = Source(write_images(tmp_path / "frames", some_frames(3)))
    with monitoring.TimedMonitor(source, None) as monitor:
        monitor.load([None], [resolve_plan(float_bundle)])
        for period in (0, 0.5):
            monitor.turn(3, period)
        monitor.time_a_batch()
        timing = monitor.speed(1).paced
    assert timing.stages_ms == {"decode": 1, "prepare": 2, "engine": 8, "handover": 16, "store": 32}
    assert (timing.event_ms.p50, timing.median_between_ms) == (59, pytest.approx((59, 59)))


def test_rows_are_timed_again_only_while_they_may_yet_differ():
    assert monitoring.median_between([[9, 10, 99], [10, 10, 11], [10, 10, 10]]) == pytest.approx((10, 10))
    assert monitoring.median_between([[10], [20], [40]]) == pytest.approx((20 / 5.595, 20 * 5.595), rel=1e-3)
    assert in_doubt({"a": (8, 12), "b": (11, 15), "apart": (16, 30), "c": (50, 52), "level": (51, 53)}) == ["a", "b"]


def test_noise_neither_chooses_a_row_nor_puts_it_on_the_front(tmp_path):
    quick, good = row(10, 0.85, specificity=0.77, auc=0.95, doubt=2), row(11, 0.9, specificity=0.84, auc=0.96, doubt=2)
    listed = entries(
        [run_of(quick, good, row(300, 0.95, auc=0.99), row(5, 0.8, auc=0.99, role="resized", standing=""))]
    )
    assert [entry.number for entry in pareto_front(listed[:3])] == [2, 3]
    assert [recommend(listed, Needs(deadline_ms=ms))[0].number for ms in (500, 600, 10.5)] == [2, 3, 1]
    assert "little room" in recommend(listed, Needs(deadline_ms=10.5))[1]
    result = write_report([run_of(quick, good)], Needs(), tmp_path)
    assert result["comparison"] == [
        {"row": 1, "headroom": 50, "auc_lost": 0.01},
        {"row": 2, "headroom": 45.45, "auc_lost": 0},
    ]
    assert (
        "| 10.0 | 50.0x | 0.010 | 0.950 | 0.770 | verified | its time cannot be told from that of row 2"
        in (tmp_path / "bench.md").read_text()
    )


def test_markdown_escapes_only_what_it_would_act_on():
    assert escaped("x86_64 [a] #2 R&D") == "x86_64 [a] #2 R&D"
    assert escaped("_a_ [b](c) &lt; a|b") == r"\_a_ [b\](c) \&lt; a\|b"


def test_the_rivals_run_the_same_network(bundle, sets, tmp_path, monkeypatch):
    (trtexec := tmp_path / "trtexec").write_text(
        f"#!{sys.executable}\nimport sys\n"
        "'--help' in sys.argv and sys.exit()\n"
        "open(dict(a.partition('=')[::2] for a in sys.argv)['--exportTimes'], 'w').write('[{\"latencyMs\": 2.5}]')"
    )
    trtexec.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    options = "--rivals", "--data", sets["tune"], "--backend=openvino", "--precision=fp32,int8", *QUICK
    assert "--calibration" in hanet("bench", bundle.path, "--out", tmp_path / "out", *options, status=2).stderr
    result = hanet_json("bench", bundle.path, "--out", tmp_path / "out", *options, "--calibration", sets["calibration"])
    *rivals, _, nvidia = result["runs"][0]["rows"][2:]
    assert [(row["backend"], row["error"]) for row in rivals] == [
        (name, None) for name in ("PyTorch eager", "stock onnxruntime", "stock onnxruntime", "OpenVINO with NNCF")
    ]
    assert [row["accuracy"]["margin_deviation"] < 1e-3 for row in rivals] == [True, True, False, False]
    assert all(list(row["speed"]["paced"]["stages_ms"]) == STAGES for row in rivals)
    assert (nvidia["backend"], nvidia["alone_ms"]["p50"]) == ("trtexec", 2.5)


@pytest.mark.integration
def test_the_papers_accuracy_is_labelled_and_never_recommended(tmp_path, monkeypatch):
    monkeypatch.setattr(paper, "SIZE", 96)
    monkeypatch.setattr(paper, "MODELS", {"vgg16": paper.MODELS["vgg16"], "hanet18": paper.MODELS["hanet34"]})
    result = hanet_json("bench", "--paper", "--out", tmp_path / "out", "--backend=openvino", "--precision=fp32", *QUICK)
    failed, timed = result["runs"][0]["rows"]
    assert "at least 224" in failed["error"]
    assert (timed["published"]["accuracy"], timed["accuracy"], result["recommendation"]["row"]) == (0.9205, None, None)
    assert "untrained" in timed["warnings"][0]
    assert "## Published accuracy" in (tmp_path / "out" / "bench.md").read_text()


def test_the_front_and_the_recommendation():
    listed = entries(
        [
            run_of(
                row(10, 0.90, standing="unverified"),
                row(11, 0.89, sensitivity=0.8, auc=0.93),
                row(12, 0.89, slowest=600, auc=0.92),
                row(13, 0.89, fitted_on=True),
                row(14, 0.89, rival=True),
                row(30, 0.92),
                row(20, 0.90),
                row(1, 0.99, frames="another set", sensitivity=0),
                row(2, 0.99).model_copy(update={"accuracy": None, "published": {"accuracy": 0.99}}),
            )
        ]
    )
    fronts = {basis: [entry.ms for entry in pareto_front(group)] for basis, group in by_basis(listed).items()}
    assert fronts == {"a": [10, 30], "another set": [1], "published": [2]}
    assert [recommend(listed, needs)[0].ms for needs in (Needs(), Needs(0.8), Needs(deadline_ms=1200))] == [20, 11, 12]
    assert "No verified choice" in recommend(listed, Needs(0.99))[1]


def test_devices_are_merged_and_their_names_stay_text(tmp_path):
    for name, run in (("a", run_of(row(50, 0.9), name=TRICKY)), ("b", run_of(row(5, 0.9), name="Orin"))):
        (tmp_path / f"{name}.json").write_text(Results(runs=[run]).model_dump_json())
    first = hanet_json("bench", "--merge", tmp_path / "a.json", tmp_path / "b.json", "--out", tmp_path / "both")
    again = hanet_json("bench", "--merge", tmp_path / "both", tmp_path / "a.json", "--out", tmp_path / "again")
    assert first == again == json.loads((tmp_path / "both" / "bench.json").read_text())
    assert "on Orin" in first["recommendation"]["text"]
    with (tmp_path / "both" / "bench.csv").open() as file:
        assert [(r["device"], r["speed.paced.event_ms.p50"]) for r in csv.DictReader(file)] == [
            (f"'{TRICKY}", "50.0"),
            ("Orin", "5.0"),
        ]
    assert not any("<b>" in (tmp_path / "both" / name).read_text() for name in ("bench.html", "bench.md"))
    (tmp_path / "a.json").write_text("{}")
    assert "not a result" in hanet("bench", "--merge", tmp_path / "a.json", "--out", tmp_path / "none", status=2).stderr


@pytest.mark.parametrize(
    ("rails", "watts"),
    [(["VDD_IN", "VDD_CPU_GPU_CV", "VDD_SOC"], 5), (["VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"], 30)],
)
def test_a_jetsons_rails_are_not_counted_twice(rails, watts, tmp_path, monkeypatch):
    (chip := tmp_path / "1-0040" / "hwmon" / "hwmon3").mkdir(parents=True)
    for number, rail in enumerate(rails, 1):
        for name, value in (
            (f"in{number}_label", rail),
            (f"in{number}_input", 5000),
            (f"curr{number}_input", 1000 * number),
        ):
            (chip / name).write_text(f"{value}\n")
    monkeypatch.setattr(power, "INA3221", tmp_path)
    assert power.find_meter().watts() == watts


def test_nvml_reports_milliwatts_and_an_older_card_gives_what_it_can(monkeypatch):
    monkeypatch.setattr(power, "_jetson_meter", lambda: None)
    monkeypatch.setattr(power.machine, "gpu_uuid", lambda: "GPU-second")
    monkeypatch.setattr("pynvml.nvmlInit", lambda: None)
    monkeypatch.setattr("pynvml.nvmlDeviceGetHandleByUUID", {"GPU-second": 1}.get)
    monkeypatch.setattr("pynvml.nvmlDeviceGetPowerUsage", {1: 71_500}.get)
    monkeypatch.setattr("pynvml.nvmlDeviceGetTotalEnergyConsumption", {1: 2500}.get)
    meter = power.find_meter()
    assert (meter.watts(), meter.joules(), meter.gpu_only) == (71.5, 2.5, True)

    def unsupported(card):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    processes = [SimpleNamespace(pid=7, usedGpuMemory=3_000_000), SimpleNamespace(pid=8, usedGpuMemory=None)]
    monkeypatch.setattr("pynvml.nvmlDeviceGetComputeRunningProcesses", {1: processes}.get)
    assert [power.gpu_megabytes(pid) for pid in (7, 8, 9)] == [3, None, None]
    monkeypatch.setattr("pynvml.nvmlDeviceGetTotalEnergyConsumption", unsupported)
    assert (power.find_meter().watts(), power.find_meter().joules) == (71.5, None)
    monkeypatch.setattr("pynvml.nvmlDeviceGetPowerUsage", unsupported)
    assert power.find_meter() is None


def test_power_is_from_the_energy_counter_and_leaves_out_the_first_second(monkeypatch):
    card = SimpleNamespace(time=0.0, joules=0.0)
    monkeypatch.setattr(power.time, "perf_counter", lambda: card.time)

    def work(seconds):
        card.joules += seconds * (50 if card.time else 300)
        card.time += seconds
        return 1000 * seconds

    assert power.mean_watts(power.Meter("", lambda: 300, joules=lambda: card.joules), work) == (50, 0.05)


def test_the_hand_crafted_baselines_join_the_plot_and_are_never_recommended(float_bundle, sets, tmp_path):
    options = float_bundle.path, "--data", sets["verify"], "--backend=openvino", "--precision=fp32", *QUICK
    result = hanet_json("bench", *options, "--baselines", sets["tune"], "--out", tmp_path / "out")
    pyramid, colours, ours = result["runs"][0]["rows"]
    assert (pyramid["model"], colours["model"]) == ("SPM-BoW-SVM", "colour-word histogram")
    assert all(row["speed"] and row["rival"] for row in (pyramid, colours))
    assert colours["accuracy"]["frames_sha256"] == ours["accuracy"]["frames_sha256"]
    assert (len(result["pareto_front"]), colours["accuracy"]["margin_shift"]) == (1, None)
    refused = hanet("bench", *options, "--baselines", sets["verify"], "--out", tmp_path / "other", status=2)
    assert "were used to fit the baselines" in refused.stderr


def test_nothing_is_recommended_on_two_ulcers_or_by_flagging_everything():
    def advice(sensitivity, **facts):
        return recommend(entries([run_of(row(10, 0.9, 1.0, **facts))]), Needs(sensitivity))[1]

    assert advice(0.99).startswith("Take row 1")
    assert "too few lesion frames" in advice(0.99, ulcers=2)
    assert "the specificity is too low" in advice(0.9, specificity=0.1)


def test_a_merge_keeps_each_runs_deadline(tmp_path):
    strict = Results(runs=[run_of(row(50, 0.9), name="strict").model_copy(update={"deadline_ms": 20.0})])
    easy = Results(runs=[run_of(row(700, 0.9), name="easy").model_copy(update={"deadline_ms": 1000.0})])
    for name, results in {"strict": strict, "easy": easy}.items():
        (tmp_path / name).write_text(results.model_dump_json())
    merge = "bench", "--merge", tmp_path / "strict", tmp_path / "easy", "--out"
    assert hanet_json(*merge, tmp_path / "own")["recommendation"]["row"] == 2
    assert hanet_json(*merge, tmp_path / "one", "--deadline", 100)["recommendation"]["row"] == 1
