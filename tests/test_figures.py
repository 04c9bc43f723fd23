"""Every script behind the manual's figures runs, on tiny input."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from station import Station
from tools import SIZE, some_frames, write_images
from typer.main import get_command
from typer.testing import CliRunner

from figures.__main__ import app
from figures.pipeline import scan_rate
from hanet.benchmarks.rivals import ONNXRUNTIME
from hanet.edge import Bundle, combine
from hanet.edge.imaging.frames import encode_jpeg
from hanet.evaluation.synthetic import SyntheticStudy, write_labelled_set

ROOT = Path(__file__).parents[1]
CASES = {
    "against-pytorch": ("{bundle} {bundle} {frames} --rounds 1", "times"),
    "assemble": ("{data} {metadata} {out} --recordings 1 --gap 2", "lesions"),
    "cascade": ("{bundle} {mostly_normal}", "speedup"),
    "combined": ("{both} {frames} --frames 1 --rounds 1", "times"),
    "encode": ("{data} {out}.mp4 --frames 4", "frames"),
    "engines": ("{bundle} --rounds 1", "openvino INT8"),
    "examinations": ("{bundle} {data} --count 1 --frames 2", "memory_mb_after"),
    "first-score": ("{bundle} --rounds 1", "first_score_s"),
    "free-engine": ("{bundle} --video {video} --rounds 1", "scan"),
    "gpu": ("--out {out} --size 64 --frames 1", "scan"),
    "page-cost": ("{bundle} {video} --turn 3", "open_ms"),
    "paired": ("{bundle} {data} --rounds 1", "openvino INT8 against stock onnxruntime"),
    "pauses": ("{data} {out} --frames 4", "views"),
    "pdf": ("{frames} --findings 1", "findings"),
    "pipeline-cost": ("{bundle} {jpegs} --rounds 1", "decoding_ms"),
    "pruned": ("{bundle} {bundle} {data} --test {data} --rounds 1", "nncf_auc"),
    "prefilter": ("{bundle} {frames}", "scan_speedup"),
    "push": ("{bundle} --size 64 --frames 2 --fps 500", "times"),
    "scaling": ("{bundle} --cases 1", "time_ratio"),
    "scan-rate": ("{bundle} --frames 4 --rounds 1 --source {frames}", "share"),
    "soak": ("{bundle} {out} --frames 12", "each_index_once"),
    "station": ("{study} --rounds 1", "ms"),
    "stock-quantiser": ("{bundle} {data} {data}", "threshold 0.5"),
    "training": ("{data} --size 64 --steps 1 --rounds 1", "share"),
    "unfamiliar": ("{bundle} {mostly_normal} {video}", "unfamiliar"),
    "ward": ("{bundle} {mostly_normal} --beds 1 --minutes 0.02", "engines"),
    "whole-study": ("{bundle} {video} {out}", "frames"),
    "worklist": ("{study} --studies 2 --rounds 1", "ms_later"),
}
"""Each script's arguments, and a figure that it must give."""
IN_A_BROWSER = "page-cost", "soak", "station", "worklist"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, calibrated, deployed_segmenter):
    folder = tmp_path_factory.mktemp("figures")
    data = write_labelled_set(folder / "data", 1, 12, 2, SIZE)
    header, *rows = data.read_text().splitlines()
    ulcers, normals = ([row for row in rows if f",{kind}," in row] for kind in ("ulcer", "normal"))
    (mostly_normal := data.with_name("mostly-normal.csv")).write_text("\n".join([header, ulcers[0], *normals[:9]]))
    (metadata := folder / "metadata.csv").write_text("video_id,frame_number,finding_class\na,1,Ulcer\na,2,Ulcer\n")
    SyntheticStudy(1, 6, size=SIZE, ulcer_every=0).write_video(video := folder / "video.mp4")
    station = Station(folder / "study")
    station.frames(0.1, 0.1)
    station.finding(0.9)
    station.stop()
    station.study.close()
    (jpegs := folder / "jpegs").mkdir()
    (jpegs / "0.jpg").write_bytes(encode_jpeg(some_frames(1)[0]))
    return {
        "jpegs": jpegs,
        "bundle": shutil.copytree(calibrated.path, folder / "bundle"),
        "both": combine([calibrated, deployed_segmenter], folder / "both").path,
        "data": data,
        "mostly_normal": mostly_normal,
        "metadata": metadata,
        "video": video,
        "frames": write_images(folder / "frames", some_frames(4)),
        "study": folder / "study",
    }


@pytest.fixture
def shortcuts(inputs, monkeypatch):
    """In the place of what is slow on any input: waits, imports, and library calls that have tests of their own."""
    for name, value in {
        "gpu.export_untrained": lambda *arguments: SimpleNamespace(bundle=Bundle(inputs["bundle"])),
        "gpu.calibrate": lambda *arguments, frames: None,
        "gpu.backend_names": lambda: ["onnxruntime"],
        "gpu._RIVALS": [],
        "gpu.scan_rate": lambda *arguments, frames, **options: scan_rate(*arguments, frames=4, **options),
        "pipeline._IMPORT": "import time; time.sleep(0.01); print()",
        "pipeline._SIZE": SIZE,
        "scaling._PER_CASE": 2,
        "speed.NNCF": ONNXRUNTIME,
        "station.time": SimpleNamespace(sleep=lambda seconds: None),
        "training.keep_freed_memory": lambda megabytes: None,
    }.items():
        monkeypatch.setattr(f"figures.{name}", value)


def test_every_script_has_a_case():
    assert set(CASES) == set(get_command(app).commands)
    files = {f"figures.{path.stem}" for path in (ROOT / "figures").glob("[!_]*.py")}
    assert files <= set(sys.modules), "figures/__main__.py must list each script"


@pytest.mark.usefixtures("shortcuts")
@pytest.mark.parametrize("name", CASES)
def test_the_script_gives_its_figure(name, inputs, tmp_path, monkeypatch, request):
    if name in IN_A_BROWSER and not (shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    monkeypatch.chdir(ROOT)
    given = inputs | {"out": tmp_path / "out"}
    if name == "prefilter":
        given["bundle"] = request.getfixturevalue("prefiltered").path
    arguments, figure = CASES[name]
    words = [word.format(**given) for word in arguments.split()]
    assert json.loads(CliRunner().invoke(app, [name, *words], catch_exceptions=False).stdout)[figure]
