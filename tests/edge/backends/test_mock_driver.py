"""The real cuda-bindings, TensorRT-RTX and ctypes, in a process whose NVIDIA driver is a mock."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
LAYER = """
import numpy as np
from hanet.edge.backends.cuda import Buffer, open_cuda
cuda, seen = open_cuda(), []
with cuda.active():
    source, target = (cuda.allocate((4, 100), np.float32) for _ in range(2))
    launch = cuda.capture(lambda: (cuda.upload(source, 3), cuda.download(Buffer(target.host, source.device), 3)))
    for value in (1, 2):
        source.host[:] = value
        launch()
        seen.append(float(target.host.sum()))
        cuda.synchronize()
        seen.append(float(target.host.sum()))
    (other := cuda.another()).reserve(1 << 20)
other.close()
cuda.close()
print(seen)
"""
PROBLEMS = """
import json, os, sys
sys.modules["timm"] = None
from hanet.edge import Bundle
from hanet.edge.backends import get_backend
from hanet.edge.core import machine
from hanet.edge.pipeline.plan import resolve_plan
found = {}
for cuda, card in ((13000, 80), (13000, 121), (13000, 61), (12080, 89)):
    os.environ.update(MOCK_CUDA=str(cuda), MOCK_SM=str(card))
    machine.gpu_name.cache_clear()
    found[card] = get_backend("tensorrt-rtx").problem()
plan = resolve_plan(Bundle(sys.argv[1]))
print(json.dumps([found, plan.engine.backend.name, plan.warnings[-1]]))
"""


@pytest.fixture(scope="module")
def on_the_mock(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    source = Path(__file__).parents[2] / "support" / "mock_cuda.c"
    subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, source, "-ldl"], check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(library.parent)}
    return lambda *code: json.loads(subprocess.check_output([sys.executable, "-c", *code], env=environment))


def test_the_cuda_layer_captures_and_replays_through_the_real_bindings(on_the_mock):
    assert on_the_mock(LAYER) == [0, 300, 300, 600]


def test_an_old_driver_or_card_is_named_and_not_chosen(on_the_mock, float_bundle):
    problems, chosen, warning = on_the_mock(PROBLEMS, float_bundle.path)
    assert (problems["80"], problems["121"], chosen) == (None, None, "openvino")
    assert "do not run on Mock (SM 61)" in problems["61"]
    assert "driver is too old: it runs CUDA 12.8" in problems["89"]
    assert warning.startswith(f"the GPU is not used: tensorrt-rtx: {problems['89']}")
