"""One contract for every backend that is usable here, and for the TensorRT runner over strict stand-ins."""

import inspect
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import stand_ins
import torch
from cuda.bindings import driver as real_driver
from tools import SIZE, hanet, hanet_json, some_frames

from hanet.edge import CheckFailedError, HanetError, choose_engine
from hanet.edge.backends import backend_names, get_backend, tensorrt_builder
from hanet.edge.backends.base import check_compiled
from hanet.edge.backends.cuda import BindingsCuda, PyCuda, open_cuda
from hanet.edge.backends.tensorrt_runner import TensorRtEngine
from hanet.edge.core import machine
from hanet.edge.imaging.heat_maps import moved_back

USABLE = [f"{b.name}:{p}" for b in map(get_backend, backend_names()) if not b.problem() for p in b.precisions()]
STAND_INS = ["graph", "no-capture", "pycuda", "rtx"]
FRAMES = some_frames(11)


def stand_in(kind, bundle, folder, plan=b"plan"):
    driver = stand_ins.Driver(can_capture=kind != "no-capture")
    cuda = PyCuda(stand_ins.pycuda_over(driver)) if kind == "pycuda" else BindingsCuda(driver)
    trt = stand_ins.tensorrt_over(driver, choose_engine(bundle, "onnxruntime", "fp32").open())
    (folder / "plan").write_bytes(plan)
    return driver, lambda: TensorRtEngine(trt, cuda, folder / "plan", SIZE, folder / "cache" if kind == "rtx" else None)


@pytest.fixture(scope="module")
def reference(exported):
    return choose_engine(exported, "torch", "fp32").open().infer(FRAMES)


@pytest.mark.parametrize("kind", USABLE + STAND_INS)
def test_the_contract(kind, bundle, reference, tmp_path, monkeypatch):
    monkeypatch.setattr("hanet.edge.backends.openvino.cpu_count", lambda: 2)  # So that it shares out a batch.
    engine = (
        stand_in(kind, bundle, tmp_path)[1]() if kind in STAND_INS else choose_engine(bundle, *kind.split(":")).open()
    )
    with engine, ThreadPoolExecutor(1) as elsewhere:
        together = engine.infer(FRAMES)
        kept = together.logits.copy()
        alone = np.concatenate([elsewhere.submit(engine.infer, frame[None]).result().scores for frame in FRAMES])
        view = np.asfortranarray(FRAMES[::-1])[::-1]
        # A GPU may pick other kernels for another batch size.
        tolerance = 2e-3 if machine.gpu_name() else 1e-7
        np.testing.assert_allclose(alone, together.scores, atol=tolerance)
        np.testing.assert_allclose(engine.infer(view[:3]).scores, together.scores[:3], atol=tolerance)
        assert np.array_equal(together.logits, kept)
        for wrong in (FRAMES.astype(np.float32), FRAMES[0], FRAMES[:, 1:], FRAMES[:0]):
            with pytest.raises(HanetError, match=f"N x {SIZE} x {SIZE} x 3"):
                engine.infer(wrong)
    rounded = kind.endswith(("int8", "fp16"))
    np.testing.assert_allclose(together.log_odds, reference.log_odds, atol=0.25 if rounded else 1e-3)
    cam = moved_back(reference.cam, bundle.manifest.heat_map_offset)
    assert np.abs(together.cam - cam).mean() < (0.05 if rounded else 1e-4) * np.abs(cam).mean()


@pytest.mark.parametrize(("kind", "launches"), [("graph", 4), ("no-capture", 0), ("pycuda", 0), ("rtx", 0)])
def test_the_runner_allocates_once_replays_its_graphs_and_frees_everything(kind, launches, bundle, tmp_path):
    driver, load = stand_in(kind, bundle, tmp_path)
    with load() as engine:
        for rows in (1, 1, 3, 1):
            engine.infer(FRAMES[:rows])
    assert (driver.allocations, driver.launches, driver.retained) == (
        4 + 2,
        launches,
        0,
    )  # Each profile has its scratch.
    with pytest.raises(HanetError, match="closed"):
        engine.infer(FRAMES)


@pytest.mark.parametrize("kind", STAND_INS)
def test_a_batch_has_two_halves_in_flight_at_once(kind, bundle, reference, tmp_path):
    driver, load = stand_in(kind, bundle, tmp_path)
    with load() as engine:
        for order in (slice(None), slice(None, None, -1)):
            np.testing.assert_allclose(engine.infer(FRAMES[order]).log_odds, reference.log_odds[order], atol=1e-3)
    assert (engine.max_batch, driver.most_in_flight, driver.allocations, driver.retained) == (16, 2, 2 * 5, 0)


@pytest.mark.parametrize("kind", ["graph", "rtx"])
def test_batches_of_every_size_take_little_more_memory_than_the_largest(kind, bundle, reference, tmp_path):
    driver, load = stand_in(kind, bundle, tmp_path)
    with load() as engine:
        engine.infer(FRAMES[:1])
        assert driver.most_memory < 2 * stand_ins.SCRATCH
        for rows in range(2, 17):
            places = np.arange(rows) % len(FRAMES)
            np.testing.assert_allclose(engine.infer(FRAMES[places]).log_odds, reference.log_odds[places], atol=1e-3)
        assert len(engine._contexts) == 5
    assert 16 * stand_ins.SCRATCH < driver.most_memory < 1.2 * 16 * stand_ins.SCRATCH


def test_rtx_keeps_its_runtime_cache_even_if_the_run_is_killed(bundle, tmp_path):
    for kept in (b"kernels;", b"kernels;kernels;"):
        with stand_in("rtx", bundle, tmp_path)[1]() as engine:
            engine.infer(FRAMES[:1])
            assert (tmp_path / "cache").read_bytes() == kept


def test_a_graph_that_tensorrt_cannot_parse_is_explained(bundle, monkeypatch):
    model = onnx.load(bundle.graph_path("fp32"))
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Swirl"
    onnx.save(model, bundle.path / "odd.onnx")
    monkeypatch.setattr(type(bundle), "graph_path", lambda self, precision: self.path / "odd.onnx")
    assert "Swirl" in hanet("build", bundle.path, "--backend=tensorrt-rtx", "--precision=fp32", status=1).stderr


@pytest.mark.parametrize(
    ("version", "card", "runs"), [("10.3.0", 70, True), ("10.3.0", 61, False), ("10.5.0", 70, False)]
)
def test_a_card_that_tensorrt_has_dropped_is_named(version, card, runs, monkeypatch):
    backend = get_backend("tensorrt")
    monkeypatch.setattr(type(backend), "version", lambda self: version)
    monkeypatch.setattr("hanet.edge.backends.tensorrt.is_installed", lambda name: True)
    monkeypatch.setattr(machine, "gpu_name", lambda: f"Old (SM {card})")
    assert (backend.problem() is None) if runs else (f"Old (SM {card}) is too old" in backend.gpu_problem())


def test_a_plan_that_tensorrt_refuses_is_explained_and_leaks_nothing(bundle, tmp_path):
    driver, load = stand_in("graph", bundle, tmp_path, plan=b"another GPU's")
    with pytest.raises(HanetError, match="another GPU or version"):
        load()
    assert driver.retained == 0


@pytest.mark.parametrize("name", ["Runtime", "ICudaEngine", "IExecutionContext", "IRuntimeConfig", "IRuntimeCache"])
def test_the_tensorrt_stand_in_has_only_real_names(name):
    import tensorrt_rtx  # Not at the top: the GPU tests must load on a machine without TensorRT.

    public = {attribute for attribute in vars(getattr(stand_ins, name)) if not attribute.startswith("_")}
    assert public
    assert public <= set(dir(getattr(tensorrt_rtx, name)))


def test_the_driver_stand_in_has_only_real_functions_with_their_real_arity():
    for name in (name for name in vars(stand_ins.Driver) if name.startswith("cu")):
        arguments = getattr(real_driver, name).__doc__.splitlines()[0].partition("(")[2].rpartition(")")[0]
        real_count = len(arguments.split(",")) if arguments else 0
        assert len(inspect.signature(getattr(stand_ins.Driver(), name)).parameters) == real_count, name


@pytest.mark.gpu
def test_the_cuda_layer_copies_and_replays_a_graph_on_a_real_gpu():
    cuda = open_cuda()
    with cuda.active():
        source, target = (cuda.allocate((4, 100), np.float32) for _ in range(2))
        onto_source = type(target)(target.host, source.device)

        def work():
            cuda.upload(source, 4)
            cuda.download(onto_source, 4)

        launch = cuda.capture(work)
        assert launch or isinstance(cuda, PyCuda)
        for value in (1, 2):
            source.host[:] = value
            (launch or work)()
            cuda.synchronize()
            assert (target.host == value).all()
    cuda.close()


@pytest.mark.gpu
def test_torch_runs_on_the_gpu_in_fp16():
    assert torch.cuda.is_available()
    assert "torch:fp16" in USABLE


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_tensorrt_rtx_builds_every_convolution_in_the_asked_type(bundle, precision):
    built = hanet_json("build", bundle.path, "--backend", "tensorrt-rtx", "--precision", precision)
    assert built["convolutions"] == {precision: 21}
    assert (bundle.path / built["file"]).read_bytes()[:4] == b"vtrt"  # A plain RTX plan, with no header of ours.


def test_a_failed_tensorrt_build_names_its_cause_and_leaves_no_engine(bundle, monkeypatch):
    (bundle.path / "junk.onnx").write_bytes(b"junk")
    monkeypatch.setattr(type(bundle), "graph_path", lambda self, precision: self.path / "junk.onnx")
    assert (
        "could not build" in hanet("build", bundle.path, "--backend=tensorrt-rtx", "--precision=fp32", status=1).stderr
    )
    assert not list((bundle.path / "engines").glob("*tensorrt*"))


def test_precisions_are_read_from_the_engine_inspector():
    def layer(kind, key, text, *names):
        return {
            "LayerType": kind,
            "Inputs": [{key: text}],
            "Metadata": "\x1e".join(f"[ONNX Layer: {n}]" for n in names),
        }

    layers = [
        layer(
            "CaskConvActPool", "Format/Datatype", "Four wide channel vectorized row major Int8 format", "conv1", "relu"
        ),
        layer("CaskConvolution", "Format/Datatype", "Channel major FP16 format where channel % 8 == 0", "a"),
        layer("correlation", "Datatype", "Float", "b"),
        layer("CaskConvolution", "Format/Datatype", "N/A due to dynamic shapes", "d") | {"Weights": {"Type": "Int8"}},
        layer("runtime_fusion", "Datatype", "Half") | {"Metadata": "[ONNX Layer: e]__gemm_from_conv1x1"},
        layer("Reformat", "Format/Datatype", "Row major linear FP32", "conv1"),
        layer("correlation", "Datatype", "Int8", "b"),  # In the other profile.
    ]
    got = tensorrt_builder.layer_precisions(tensorrt_builder.kernels_in_inspector(json.dumps({"Layers": layers})))
    assert got == {"conv1": "int8", "relu": "int8", "a": "fp16", "b": "fp32", "d": "int8", "e": "fp16"}
    with pytest.raises(CheckFailedError, match=r"1 of 3 .* b \(fp32, not int8\)$"):
        check_compiled("tensorrt", dict.fromkeys(["conv1", "b", "c"], "int8"), got)


def test_what_the_inspector_does_not_show_is_unknown_and_not_wrong():
    int8, residual = {"Format/Datatype": "Int8"}, {"Format/Datatype": "Row major linear FP32"}
    conv = {"LayerType": "CaskConvolution", "Inputs": [residual, int8]}
    layers = [
        conv | {"Metadata": "[ONNX Layer: a]", "Weights": {"Type": "Int8"}},
        conv | {"Metadata": "[ONNX Layer: b]"},
        conv | {"Metadata": ""},
        {"LayerType": "fusion", "Inputs": [residual], "Metadata": "[ONNX Layer: d]"},
        {"LayerType": "CaskConvolution", "Inputs": [{}]},
        "only a name",
    ]
    for information, counts in ((json.dumps({"Layers": layers}), {"int8": 1, "unknown": 3}), ("", {"unknown": 4})):
        got = tensorrt_builder.layer_precisions(tensorrt_builder.kernels_in_inspector(information))
        assert check_compiled("tensorrt", dict.fromkeys("abcd", "int8"), got) == counts


def test_a_builder_that_is_killed_says_so(bundle, tmp_path, monkeypatch):
    (tmp_path / "python").write_text("#!/bin/sh\necho 'RuntimeWarning: something else' >&2\nkill -9 $$\n")
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    assert (
        "was killed, most likely for lack of memory"
        in hanet("build", bundle.path, "--backend=tensorrt-rtx", status=1).stderr
    )


def test_a_missing_dla_library_names_its_package(monkeypatch):
    def version(self):
        raise ImportError("libnvdla_compiler.so: cannot open shared object file")

    backend = get_backend("tensorrt-rtx")
    monkeypatch.setattr(type(backend), "version", version)
    monkeypatch.setattr(machine, "gpu_name", lambda: "Orin (SM 87)")
    assert "apt install nvidia-l4t-dla-compiler" in backend.problem()


def test_rtx_specialises_its_kernels_before_it_runs_them(bundle, tmp_path):
    with stand_in("rtx", bundle, tmp_path)[1]() as engine:
        assert engine._config.dynamic_shapes_kernel_specialization_strategy.name == "EAGER"


def test_openvino_checks_its_engine_again_when_it_loads_it_for_batches(bundle, monkeypatch):
    monkeypatch.setattr("hanet.edge.backends.openvino.cpu_count", lambda: 2)
    other, spec = (choose_engine(bundle, "openvino", precision) for precision in ("fp32", "int8"))
    with spec.open() as engine:
        (bundle.path / spec.built().file).write_bytes((bundle.path / other.built().file).read_bytes())
        with pytest.raises(HanetError, match="not the file that the manifest records"):
            engine.infer(FRAMES)


@pytest.mark.parametrize(
    ("version", "typed"), [("10.3.0", False), ("10.11.0.33", False), ("10.12.0", True), ("11.4.0", True)]
)
def test_strong_typing_is_used_from_10_12(version, typed):
    assert tensorrt_builder.is_strongly_typed(version, rtx=False) is typed


def test_doctor_reports_every_backend():
    backends = {backend["name"]: backend for backend in hanet_json("doctor")["backends"]}
    assert set(backends) == {"tensorrt", "tensorrt-rtx", "torch", "openvino", "onnxruntime"}
    assert backends["onnxruntime"]["usable"]
    assert backends["tensorrt-rtx"]["can_build"]
    assert all(backend["usable"] or backend["problem"] for backend in backends.values())


@pytest.mark.skipif(bool(machine.gpu_name()), reason="it times the CPU's backends")
@pytest.mark.parametrize(
    ("seconds", "chosen"), [([2, 1], "onnxruntime"), ([1.02, 1], "openvino"), ([1, 2], "openvino")]
)
def test_auto_takes_the_backend_that_measured_faster(seconds, chosen, float_bundle, monkeypatch):
    monkeypatch.setattr("hanet.edge.inference.engines.median_latencies", lambda engines: seconds)
    assert len(hanet_json("build", float_bundle.path)["times_ms"]) == 2
    assert choose_engine(type(float_bundle)(float_bundle.path)).backend.name == chosen
