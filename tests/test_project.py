"""Rules for the project as a whole."""

import ast
import graphlib
import importlib
import os
import re
import shutil
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import pytest
from tools import hanet_without

ROOT = Path(__file__).parents[1]
ROWS = [
    ["cli"],
    ["optimisation"],
    ["benchmarks", "training", "contractions"],
    ["calibration"],
    ["release"],
    ["export"],
    ["evaluation"],
    ["edge"],
]
ROW = {package: row for row, packages in enumerate(ROWS) for package in packages}
SOURCE = [path for package in ROW for path in (ROOT / package).rglob("*.py")]
TORCH = ["torch", "timm", "torchvision", "safetensors"]


def imports(path):
    """The absolute name of everything that a file imports."""
    package = ["hanet", *path.relative_to(ROOT).parts[:-1]]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            yield from ([*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names)


@pytest.mark.parametrize("package", ROW)
def test_a_folder_imports_only_from_the_rows_below_it(package):
    found = [(path, name) for path in (ROOT / package).rglob("*.py") for name in imports(path)]
    assert found
    for path, name in found:
        if name[0] == "hanet" and name[1] != package:
            assert ROW[name[1]] > ROW[package], f"{path} imports {'.'.join(name)}"
        assert name[0] not in TORCH or package in ("export", "training"), f"{path} imports {name[0]}"
        assert name[0] not in ("figures", "unittest"), f"{path} is shipped, and imports {name[0]}"


def test_each_part_of_edge_imports_only_from_those_below_it():
    rows = (
        "ward",
        "web",
        "hospital",
        "report",
        "pipeline",
        "study",
        "inference",
        "backends sources",
        "bundle",
        "imaging rendering",
        "core",
    )
    row = {part: number for number, parts in enumerate(rows) for part in parts.split()}
    assert {path.name for path in (ROOT / "edge").iterdir()} - {"__init__.py", "__pycache__", "py.typed"} == set(row)
    for part in row:
        for path in (ROOT / "edge" / part).rglob("*.py"):
            for name in (name for name in imports(path) if name[0] == "hanet" and name[2] != part):
                assert row[name[2]] > row[part], f"{path} imports {'.'.join(name)}"


def test_no_modules_import_each_other_in_a_circle():
    modules = {("hanet", *path.relative_to(ROOT).with_suffix("").parts): path for path in SOURCE}
    uses = {
        module: {used for name in imports(path) for used in (tuple(name), tuple(name[:-1])) if used in modules}
        for module, path in modules.items()
    }
    assert any(uses.values())
    graphlib.TopologicalSorter(uses).prepare()


def test_no_two_classes_share_a_name():
    nodes = (node for path in SOURCE for node in ast.walk(ast.parse(path.read_text())))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("package", ROW)
def test_every_public_name_exists(package):
    module = importlib.import_module(f"hanet.{package}")
    assert all(hasattr(module, name) for name in module.__all__)


def test_every_code_folder_is_type_checked_and_goes_into_an_image():
    assert {path.parent.name for path in ROOT.glob("*/py.typed")} == set(ROW)
    assert set(re.findall(r"PACKAGES := (.*)", (ROOT / "Makefile").read_text())[0].split()) == set(ROW)
    assert set(re.findall(r"^!(\w+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE)) == set(ROW)


def test_the_command_starts_without_loading_anything_heavy():
    heavy = {
        *TORCH,
        "sklearn",
        "scipy",
        "matplotlib",
        "openvino",
        "onnxruntime",
        "av",
        "openpyxl",
        "cv2",
        "onnx",
        "PIL",
        "aiohttp",
    }
    code = f"import sys, hanet.cli.main; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_board_without_torch_calibrates_tunes_verifies_and_scans(float_bundle, sets, video, tmp_path):
    parts = [word for part, path in sets.items() for word in (f"--{part}", path)]
    deployed = hanet_without(TORCH, "deploy", float_bundle.path, *parts, "--frames", 32, "--sensitivity", 0.99)
    assert deployed.returncode == 0, deployed.stderr
    assert re.search("PASS: (openvino|onnxruntime) INT8", deployed.stdout)
    scanned = hanet_without(TORCH, "scan", float_bundle.path, video, "--out", tmp_path / "study")
    assert "60 frames: 60 scored" in scanned.stdout


def test_a_missing_extra_is_one_line_with_the_install_command(checkpoint, tmp_path):
    result = hanet_without(TORCH, "export", checkpoint, "--out", tmp_path / "bundle")
    assert result.returncode == 2
    assert result.stderr == f"error: torch is not installed: run {sys.executable} -m pip install 'hanet-edge[export]'\n"


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_the_cpu_runtimes_neither_connect_nor_keep_an_identity(backend, bundle, video, tmp_path):
    """`CI` is unset, because OpenVINO is silent there anyway. The audit hook stops a connection before it is made."""
    code = """
import os, sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request"):
        os._exit(99)
    if event == "import" and arguments[0] in ("openvino", "onnxruntime"):
        assert os.environ[{"openvino": "OPENVINO_TELEMETRY_OPTOUT"}.get(arguments[0], "ORT_DISABLE_TELEMETRY")] == "1"
sys.addaudithook(refuse)
from hanet.cli.main import main
main()
"""
    (home := tmp_path / "home").mkdir()
    environment = {"PATH": os.environ["PATH"], "HOME": str(home)}
    command = [
        sys.executable,
        "-c",
        code,
        "scan",
        bundle.path,
        video,
        "--backend",
        backend,
        "--out",
        tmp_path / "study",
    ]
    assert subprocess.run(command, env=environment, check=False).returncode == 0
    assert not list(home.rglob("*"))


def test_the_wheel_holds_every_file_of_the_code_folders_and_no_other(tmp_path):
    for name in ROW:
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {f"hanet/{path.relative_to(tmp_path)}" for path in tmp_path.rglob("*") if path.is_file()}
    shutil.copytree(ROOT / "figures", tmp_path / "figures")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, capture_output=True, check=True)
    (wheel,) = (tmp_path / "dist").iterdir()
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected
