"""Makes a tiny model and its frames here, and takes them from deploy to report with the Python that is given."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

from hanet.edge import Bundle, FrameScorer
from hanet.evaluation.synthetic import SyntheticStudy, write_labelled_set
from hanet.export import export_bundle
from hanet.export.onnx_file import plain_graph
from hanet.training.demo_model import train_demo_model

SIZE = 64


def on_the_board(*arguments):
    print("hanet", *arguments, flush=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    said = subprocess.check_output([sys.argv[1], "-m", "hanet.cli", *arguments, "--json"], env=environment)
    return [json.loads(line) for line in said.splitlines()]


def main():
    train_demo_model(Path("model.safetensors"), SIZE, mask_diameter=0)
    onnx.save(plain_graph(export_bundle("model.safetensors", "here").bundle), "model.onnx")
    parts = [
        f"--{part}={write_labelled_set(Path(part), seed, cases, 16, SIZE)}"
        for part, seed, cases in (("calibration", 11, 3), ("tune", 12, 5), ("verify", 13, 6))
    ]
    (study := SyntheticStudy(21, 20, size=SIZE, ulcer_every=20)).write_video(Path("exam.mp4"))

    options = "--preprocessing=imagenet", "--frames=24", "--sensitivity=0.99", "--precision=int8"
    (record,) = on_the_board("deploy", "model.onnx", *parts, *options, "--out=bundle")
    assert (record["verdict"], record["versions"]["python"][:4]) == ("pass", "3.10")
    assert "aarch64" in record["device"]
    start, *events, summary = on_the_board(
        "scan", "bundle", "exam.mp4", "--precision=int8", "--require-verified", "--out=study"
    )
    assert (start["precision"], summary["counts"]["scored"]) == ("int8", len(study.shots))
    with FrameScorer(Bundle("bundle"), backend="onnxruntime", precision="fp32") as here:
        expected = [here.score(frame).score for frame in study]
    scores = [event["score"] for event in events if event["type"] == "frame"]
    assert np.corrcoef(scores, expected)[0, 1] > 0.95
    (report,) = on_the_board("report", "study")
    assert len(report["findings"]) == summary["findings"] > 0
    print(f"PASS: {record['backend']} INT8 on {record['device']}, under QEMU")


if __name__ == "__main__":
    main()
