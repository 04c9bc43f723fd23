"""One small synthetic model is trained, exported and calibrated once; tests that change a bundle get a copy."""

import fcntl
import gc
import os
import shutil
import subprocess
from pathlib import Path

import one_core  # noqa: F401  (before any runtime counts the cores)
import pytest
import steady_times  # noqa: F401
from live import Camera, Command
from pointing import OPTIONS, write_segmenter, write_spotted_set
from station import Station
from tools import SIZE, as_passed, hanet

from hanet.calibration import calibrate
from hanet.edge import Bundle, choose_engine
from hanet.edge.bundle.prefilter_records import PrefilterCost, PrefilterLimits, PrefilterRecord
from hanet.edge.core import machine
from hanet.evaluation import read_labels
from hanet.evaluation.synthetic import SyntheticStudy, write_labelled_set
from hanet.export import ExportOptions, export_bundle
from hanet.training.demo_model import train_demo_model


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The longest tests start first, and far apart, so that each falls to a process of its own."""
    for item in items:
        if "once" in item.fixturenames or item.get_closest_marker("long"):
            item.add_marker("integration")
    long = [item for item in items if item.get_closest_marker("long")]
    items[:] = [item for item in items if item not in long]
    for place, item in enumerate(long):
        items.insert(place * (len(items) // 4 + 2), item)


def pytest_collection_finish():
    """Otherwise every full collection walks through all that PyTorch and the other libraries have loaded."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not machine.gpu_name():
        pytest.skip("no NVIDIA GPU")


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Makes a file or folder in whichever test process first needs it."""
    work = tmp_path_factory.getbasetemp()
    work = work.parent if "PYTEST_XDIST_WORKER" in os.environ else work

    def made(name, make):
        with (work / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (work / f"{name}.done").exists():
                make(work / name)
                (work / f"{name}.done").touch()
        return work / name

    return made


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real capsule frames are not beside the repository; their licences keep them out of it")
    return folder


@pytest.fixture(scope="session")
def checkpoint(once):
    return once("model.safetensors", lambda path: train_demo_model(path, SIZE, mask_diameter=SIZE * 7 // 8))


@pytest.fixture(scope="session")
def sets(once):
    """Label files of three synthetic sets that share no case."""
    sizes = {"calibration": (11, 4), "tune": (12, 6), "verify": (13, 8)}
    return {
        name: once(name, lambda to: write_labelled_set(to, *sizes[to.name], 16, SIZE)) / "labels.csv" for name in sizes
    }


@pytest.fixture(scope="session")
def exported(once, checkpoint):
    return Bundle(once("exported", lambda folder: export_bundle(checkpoint, folder, ExportOptions(size=SIZE))))


@pytest.fixture(scope="session")
def calibrated(once, exported, sets):
    def make(folder):
        calibrate(Bundle(shutil.copytree(exported.path, folder)), read_labels(sets["calibration"]), frames=48)

    return Bundle(once("calibrated", make))


@pytest.fixture(scope="session")
def student(once, calibrated, sets):
    def make(folder):
        teacher = shutil.copytree(calibrated.path, folder.with_name("teacher"))
        options = "--size", 64, "--epochs", 6, "--learning-rate", 3e-4
        hanet("distil", teacher, sets["calibration"].parent, *options, "--out", folder)

    return Bundle(once("student", make))


@pytest.fixture(scope="session")
def pruned(once, calibrated, sets):
    return Bundle(
        once("pruned", lambda to: hanet("prune", calibrated.path, sets["calibration"], "--keep=0.7", "--out", to))
    )


@pytest.fixture(scope="session")
def spots(once):
    """As `sets`, with blood in place of ulcers."""
    sizes = {"calibration": (31, 32), "tune": (32, 60), "verify": (33, 80)}
    return {
        part: once(f"spots-{part}", lambda to, size=size: write_spotted_set(to, *size)) / "labels.csv"
        for part, size in sizes.items()
    }


@pytest.fixture(scope="session")
def deployed_segmenter(once, spots):
    def make(folder):
        parts = [word for part, path in spots.items() for word in (f"--{part}", path)]
        model = write_segmenter(folder.with_suffix(".onnx"))
        hanet("deploy", model, "--output=mask", *OPTIONS, *parts, "--frames=24", "--sensitivity=1", "--out", folder)

    return Bundle(once("segmenter", make))


@pytest.fixture
def segmenter(deployed_segmenter, tmp_path):
    return Bundle(shutil.copytree(deployed_segmenter.path, tmp_path / "segmenter"))


@pytest.fixture
def float_bundle(exported, tmp_path):
    return Bundle(shutil.copytree(exported.path, tmp_path / "float-bundle"))


@pytest.fixture
def bundle(calibrated, tmp_path):
    return Bundle(shutil.copytree(calibrated.path, tmp_path / "bundle"))


@pytest.fixture
def prefiltered(bundle):
    cost = PrefilterCost(frames=1, skipped=0, findings=0, findings_lost=0, mean_delay_s=0, max_delay_s=0)
    limits = PrefilterLimits(local_change=5, global_change=1, guard_band=0)
    record = PrefilterRecord(limits=limits, threshold=0.5, graph_sha256="0" * 64, fitted=cost, held_out=cost)
    bundle.store_prefilter(record)
    return as_passed(bundle)


@pytest.fixture(scope="session")
def study():
    return SyntheticStudy(21, 60, size=SIZE, ulcer_every=20)


@pytest.fixture(scope="session")
def video(once, study):
    return once("study.mp4", study.write_video)


@pytest.fixture
def launch(request):
    """Starts `hanet` in a process that does not outlive the test."""
    if "bundle" in request.fixturenames:  # A new process takes far longer to import onnx than this one to build.
        choose_engine(request.getfixturevalue("bundle")).built()

    def start(*arguments, **options):
        request.addfinalizer((command := Command(*arguments, **options)).close)
        return command

    return start


@pytest.fixture(scope="session")
def keys(once):
    """`release` and `other`, each as .key and .pub, and a certificate for 127.0.0.1."""

    def make(folder):
        folder.mkdir()
        lines = [f"ecparam -genkey -name prime256v1 -noout -out {name}.key" for name in ("release", "other")]
        lines += [f"ec -in {name}.key -pubout -out {name}.pub" for name in ("release", "other")]
        lines.append("req -x509 -key other.key -subj /CN=ward -addext subjectAltName=IP:127.0.0.1 -out other.crt")
        for line in lines:
            subprocess.run(["openssl", *line.split()], cwd=folder, check=True, capture_output=True)

    return once("keys", make)


@pytest.fixture
def camera():
    yield (made := Camera())
    made.close()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def tabs(browser):
    """Opens tabs that must raise no error, and ask for nothing but their own server's pages."""
    context, trouble = browser.new_context(viewport={"width": 1440, "height": 900}, has_touch=True), []
    context.set_default_timeout(30_000)
    context.on("weberror", lambda error: trouble.append(error.error))
    context.on("dialog", lambda dialog: trouble.append(dialog))
    context.on("console", lambda line: "Content Security Policy" in line.text and trouble.append(line.text))
    context.on("request", lambda r: r.url.startswith(("http://127.0.0.1:", "file:", "data:")) or trouble.append(r.url))
    yield context.new_page
    context.close()
    assert not trouble


@pytest.fixture
def page(tabs):
    return tabs()


@pytest.fixture
def station(tmp_path):
    """Four findings. By score they are 2, 4, 3, 1."""
    made = Station(tmp_path / "study")
    made.frames(*[0.1] * 10)
    for scores in ((0.6,), (0.55, 0.9, 0.6), (0.7,), (0.8,)):
        made.finding(*scores)
    yield made
    made.stop()
    made.study.close()
