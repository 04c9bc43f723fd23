"""One small synthetic model is trained, exported and calibrated once; tests that change a bundle get a copy."""

import shutil
from pathlib import Path

import pytest
from tools import SIZE

from hanet.calibration import calibrate
from hanet.edge import Bundle, machine
from hanet.evaluation import read_labels
from hanet.evaluation.synthetic import SyntheticStudy, write_labelled_set
from hanet.export import ExportOptions, export_bundle
from hanet.training.demo_model import train_demo_model


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not machine.gpu_name():
        pytest.skip("no NVIDIA GPU")


@pytest.fixture(scope="session")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real capsule frames are not beside the repository; their licences keep them out of it")
    return folder


@pytest.fixture(scope="session")
def checkpoint(work):
    train_demo_model(work / "model.safetensors", SIZE)
    return work / "model.safetensors"


@pytest.fixture(scope="session")
def sets(work):
    """Label files of three synthetic sets that share no case."""
    sizes = {"calibration": (11, 4), "tune": (12, 6), "verify": (13, 8)}
    return {name: write_labelled_set(work / name, seed, cases, 16, SIZE) for name, (seed, cases) in sizes.items()}


@pytest.fixture(scope="session")
def exported(work, checkpoint):
    return export_bundle(checkpoint, work / "exported", ExportOptions(size=SIZE)).bundle


@pytest.fixture(scope="session")
def calibrated(work, exported, sets):
    bundle = Bundle(shutil.copytree(exported.path, work / "calibrated"))
    calibrate(bundle, read_labels(sets["calibration"]), frames=48)
    return bundle


@pytest.fixture
def float_bundle(exported, tmp_path):
    return Bundle(shutil.copytree(exported.path, tmp_path / "float-bundle"))


@pytest.fixture
def bundle(calibrated, tmp_path):
    return Bundle(shutil.copytree(calibrated.path, tmp_path / "bundle"))


@pytest.fixture(scope="session")
def study():
    return SyntheticStudy(21, 60, size=SIZE, ulcer_every=20)


@pytest.fixture(scope="session")
def video(work, study):
    study.write_video(work / "study.mp4")
    return work / "study.mp4"
