"""What differs on a board, against stand-ins for its driver and its Python."""

import ctypes
import os
import subprocess
from types import SimpleNamespace

import pytest
from tools import hanet, hanet_events, hanet_json, some_frames, write_images

from hanet.edge import HanetError
from hanet.edge.backends import get_backend, openvino, runtimes
from hanet.edge.core import machine


def driver(status=0, multiprocessors=8, gigabytes=7.4):
    def gives(value):
        def call(target, *arguments):
            getattr(target, "_obj", target).value = value(*arguments) if callable(value) else value
            return 0

        return call

    return SimpleNamespace(
        cuInit=lambda flags: status,
        cuDeviceGet=gives(0),
        cuDriverGetVersion=gives(12060),
        cuDeviceGetName=gives(b"Orin"),
        cuDeviceComputeCapability=lambda major, minor, device: gives(8)(major) + gives(7)(minor),
        cuDeviceGetAttribute=gives(lambda attribute, device: {16: multiprocessors, 18: 1}[attribute]),
        cuDeviceTotalMem_v2=gives(int(gigabytes * 2**30)),
        cuGetErrorName=lambda status, name: gives(b"CUDA_ERROR_NOT_SUPPORTED")(name),
    )


@pytest.fixture
def jetson(monkeypatch):
    files, real = {"/etc/nv_tegra_release": "# R36"}, ctypes.CDLL

    def become(cuda, module="p3767-0005"):
        files["/proc/device-tree/compatible"] = f"nvidia,p3768-0000+{module}\0nvidia,tegra234"
        monkeypatch.setattr(
            ctypes, "CDLL", lambda name, *a, **k: cuda if name == "libcuda.so.1" else real(name, *a, **k)
        )
        machine.gpu_name.cache_clear()

    monkeypatch.setattr(machine, "system_text", lambda path: files.get(path, ""))
    yield become
    machine.gpu_name.cache_clear()


def test_each_kind_of_orin_is_a_processor_of_its_own(jetson):
    names = []
    for cuda, module in ((driver(), "p3767-0005"), (driver(), "p3767-0001"), (driver(0, 16, 61.4), "p3701-0005")):
        jetson(cuda, module)
        names.append(machine.gpu_name())
    assert (names[0], len(set(names))) == ("Orin, p3767-0005, 8 multiprocessors, 8 GB (SM 87)", 3)


def test_a_gpu_that_cannot_be_used_is_named_with_its_error(jetson, bundle, tmp_path):
    jetson(driver(801))
    problem = hanet_json("doctor")["gpu_problem"]
    assert "801 (CUDA_ERROR_NOT_SUPPORTED)" in problem
    assert "render" in problem
    assert get_backend("tensorrt-rtx").problem() == problem
    images = write_images(tmp_path / "images", some_frames(1))
    assert problem in hanet_events("scan", bundle.path, images, "--out", tmp_path / "study")[0]["warnings"]


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"/sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        ({"/sys/fs/cgroup/cpu.max": "150000 100000"}, 2),
        ({"/proc/self/cgroup": "0::/ward.slice/hanet.service", "/sys/fs/cgroup/ward.slice/cpu.max": "30000 10000"}, 3),
        ({"/sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000", "/sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"/sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "/sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_threads_keep_to_a_containers_quota(files, cores, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    monkeypatch.setattr(machine, "system_text", lambda path: files.get(path, ""))
    assert machine.cpu_count() == runtimes.session_options().intra_op_num_threads == cores
    assert openvino._config().get("INFERENCE_NUM_THREADS", 64) == cores


def test_a_run_needs_no_memfd(bundle, tmp_path, monkeypatch):
    """conda-forge's Python has none."""
    monkeypatch.delattr(os, "memfd_create", raising=False)
    images = write_images(tmp_path / "images", some_frames(2))
    assert "2 scored" in hanet("scan", bundle.path, images, "--out", tmp_path / "study").stdout


def test_an_onnxruntime_that_aborts_with_cores_off_is_a_message(monkeypatch, request):
    request.addfinalizer(runtimes.onnxruntime_problem.cache_clear)
    runtimes.onnxruntime_problem.cache_clear()
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    monkeypatch.setattr(machine, "system_text", lambda path: "0-3" if path.endswith("online") else "0-5")
    monkeypatch.setattr(subprocess, "run", lambda *arguments, **options: SimpleNamespace(returncode=-6))
    assert "cores turned off" in get_backend("onnxruntime").problem()
    with pytest.raises(HanetError, match="nvpmodel"):
        runtimes.session(b"")
