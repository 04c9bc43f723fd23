"""Small things that many tests need."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from PIL import Image
from typer.testing import CliRunner

from hanet.cli.main import app
from hanet.edge import Bundle, FrameEvent
from hanet.edge.backends.base import Engine
from hanet.edge.bundle.manifest import Used, VerdictRecord
from hanet.edge.core.clock import Clock
from hanet.edge.inference.running import EngineError
from hanet.edge.pipeline.plan import resolve_plan
from hanet.evaluation.synthetic import labelled_frames
from hanet.export.onnx_file import plain_graph

SIZE = 96

_WITHOUT = """
import sys
class Absent:
    modules = sys.argv.pop(1).split(",")
    def find_spec(self, name, path=None, target=None):
        if name in self.modules:
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Absent())
sys.path.append(sys.argv.pop(1))
import steady_times
from hanet.cli.main import main
main()
"""


def hanet(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    assert "unexpected" not in result.stderr
    return result


def hanet_json(*arguments, status=0):
    return json.loads(hanet(*arguments, "--json", status=status).stdout)


def hanet_events(*arguments, status=0):
    return [json.loads(line) for line in hanet(*arguments, "--json", status=status).stdout.splitlines()]


def hanet_without(modules, *arguments):
    """Run the command in a process where these modules are not installed."""
    command = [sys.executable, "-c", _WITHOUT, ",".join(modules), str(Path(__file__).parent), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def some_frames(count, size=SIZE, seed=5):
    return np.stack([image for image, _, _ in labelled_frames(seed, 1 + count // 8, 8, size)][:count])


def write_images(folder, images):
    folder.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{number}.png")
    return folder


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class FakeClock(Clock):
    """Waiting moves the time, and takes none."""

    def __init__(self, overshoot=0.0):
        self.time, self.overshoot = 100.0, overshoot

    def now(self):
        return self.time

    def wait_until(self, moment, stop):
        self.time = max(self.time, moment + self.overshoot)


class ScriptedEngine(Engine):
    """Gives each frame the log odds that a function names."""

    def __init__(self, log_odds_of, size=SIZE):
        super().__init__(size)
        self.log_odds_of = log_odds_of

    def _run(self, batch):
        return np.array([[0, self.log_odds_of(batch[0])]], np.float32), np.zeros((1, 4, 4), np.float32)


class InlineWorker:
    """Runs an engine in this process, where a test can script it."""

    max_batch, engine_s = 1, 0.0

    def __init__(self, engine):
        self.engine = engine

    def ready(self, timeout):
        return True

    def submit(self, frames, timeout):
        def answer():
            try:
                return self.engine.infer(np.stack(frames))
            except Exception as error:
                raise EngineError(str(error)) from error

        return answer

    def close(self):
        pass

    kill = close


def damage(bundle, constant, factor):
    """Multiply one constant of the INT8 graph, as a bad calibration might have."""
    model = onnx.load(bundle.graph_path("int8"))
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == constant)
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * np.float32(factor), constant))
    bundle.store_int8(model.SerializeToString(), bundle.manifest.calibration)


def as_passed(bundle, precision="fp32", backend="auto"):
    """With a verdict that lets its shortcuts run, for tests of those and not of the gate."""
    plan = resolve_plan(bundle := Bundle(bundle.path), backend=backend, precision=precision, trial=True)
    verdict = VerdictRecord(
        verdict="pass",
        graph_sha256=plan.engine.graph_sha256,
        backend=plan.engine.backend.name,
        processor=plan.engine.backend.processor(),
        engine_sha256=plan.engine.built().sha256,
        threshold=plan.threshold,
        frames_sha256="0" * 64,
        limits={},
        speedup=2,
        reached={"specificity": 1},
        **{name: (sha256, "pass") for name, sha256 in plan.shortcuts.items()},
    )
    bundle.store_verdict(verdict, Used())
    return bundle


def frame_event(index, **fields):
    return FrameEvent(**{"index": index, "time_s": 0, "name": None, "status": "scored", "latency_ms": 1} | fields)


def write_three_classes(bundle, path):
    """A bundle's model as a user's ONNX file, with a third class that is never likely."""
    model = plain_graph(bundle)
    for tensor in model.graph.initializer:
        if (extra := {"fc.weight": 0, "fc.bias": -9}.get(tensor.name)) is not None:
            value = onnx.numpy_helper.to_array(tensor)
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.concatenate([value, value[:1] + extra]), tensor.name))
    onnx.save(model, path)
    return path
