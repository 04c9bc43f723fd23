import json
import re

import numpy as np
import pytest
from PIL import Image
from pointing import SIDE, Model
from tools import hanet, hanet_events, hanet_json, some_frames

from hanet.edge import Bundle, FrameScorer
from hanet.edge.bundle.folder import write_manifest
from hanet.edge.bundle.model import Classes
from hanet.edge.bundle.readout import Readout
from hanet.evaluation import read_labels


def tinted_set(folder, seed):
    """Blue is a bleed, which the model is sure of. Green is an ulcer, which it is not."""
    folder.mkdir()
    rows, random = ["file,label"], np.random.default_rng(seed)
    for number, frame in enumerate(some_frames(105, SIDE, seed)):
        tint = random.uniform(150, 200) * (np.arange(3) == number % 3)
        Image.fromarray((frame // 5 + tint).astype(np.uint8)).save(folder / f"{number}.png")
        rows.append(f"{number}.png,{('normal', 'ulcer', 'bleed')[number % 3]}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder / "labels.csv"


def test_each_class_reaches_the_sensitivity_wherever_the_model_runs(tmp_path):
    model, bundle = Model(), tmp_path / "bundle"
    colours = model.op("Flatten", model.op("GlobalAveragePool", "picture"))
    logits = model.op("Gemm", colours, np.array([[0, 0, 9], [0, 3, 9], [0, 0, 18.0]]), np.array([0, -5, -3.0]))
    options = "--preprocessing=0-1", "--classes=normal,ulcer,bleed", "--flag=ulcer,bleed"
    hanet("export", model.save(tmp_path / "m.onnx", logits), *options, "--multi-label", "--out", bundle)
    tuning, gate = tinted_set(tmp_path / "tune", 1), tinted_set(tmp_path / "gate", 2)
    tuned = hanet_json("tune", bundle, tuning, "--sensitivity=0.99")
    limits = tuned["thresholds"]
    assert (limits["ulcer"] < 0.1 < 0.9 < limits["bleed"], tuned["specificity"]) == (True, 1)
    assert min(tuned["metrics"][f"sensitivity, {name}"]["value"] for name in limits) >= 0.99

    start, *events = hanet_events("scan", bundle, gate.parent, "--out", tmp_path / "study")
    frames = [each for each in events if each["type"] == "frame"]
    assert (start["thresholds"], len(frames)) == (limits, 105)
    for frame in frames:
        reached = [name for name, score in frame["scores"].items() if score >= limits[name]]
        assert frame["flagged"] == bool(reached) == (frame["score"] >= start["threshold"])
        assert not reached or frame["label"] == ("normal", "ulcer", "bleed")[frame["index"] % 3]
    assert re.search(
        r"PASS: .* at the thresholds 0\.0\d+ for ulcer and 0\.9\d+ for bleed", hanet("verify", bundle, gate).stdout
    )
    hanet("handover", bundle, "--out", tmp_path / "engine")
    assert list(json.loads((tmp_path / "engine" / "contract.json").read_text())["tensors"]["class_shifts"]) == [*limits]

    with FrameScorer(opened := Bundle(bundle)) as scorer:
        assert (scorer.warnings, scorer.score(read_labels(gate).samples[1].path).scores) == ([], frames[1]["scores"])
    edited = opened.manifest.threshold.model_copy(update={"by_class": limits | {"ulcer": 0.9}})
    write_manifest(bundle, opened.manifest.model_copy(update={"threshold": edited}))
    assert hanet_json("info", bundle)["standing"] == "unverified"


def test_a_softmax_gives_each_class_its_probability_and_another_threshold_moves_them_all():
    readout = Readout(Classes(names=("a", "normal", "b"), flagged=("b", "a")), 0.5, {"b": 0.2, "a": 0.5})
    logits = np.log([[1, 1, 0.45, 0.3, 0.25]])
    (scores,) = readout.scores(logits)
    assert (scores, readout.label(scores)) == (pytest.approx({"b": 0.25, "a": 0.45}), "b")
    assert readout.shifted(logits)[0, :2] == pytest.approx([0, np.log(4 / 3)])
    assert readout.thresholds_at(0.8) == pytest.approx({"b": 0.5, "a": 0.8})
