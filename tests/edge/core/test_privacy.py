import os
import stat
import subprocess
import sys

import pytest
from tools import frame_event, hanet

from hanet.edge import Study
from hanet.edge.core.files import staged_folder, write_atomically
from hanet.edge.report.writing import write_report
from hanet.edge.study.database import entries


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*") if not path.is_symlink()}


@pytest.mark.parametrize(
    ("around", "expected"),
    [(0o777, {0o700, 0o600}), (0o2775, {0o2770, 0o660}), (0o2755, {0o2750, 0o640})],
    ids=["plain", "a group that writes", "a group that reads"],
)
def test_what_is_written_is_its_owners_alone_unless_a_setgid_folder_shares_it(around, expected, tmp_path):
    tmp_path.chmod(around)
    study = Study.create(tmp_path / "bed" / "study")
    study.append(entries([frame_event(0)]))
    write_atomically(tmp_path / "record.json", b"{}")
    with staged_folder(tmp_path / "marked") as folder:
        (folder / "frames").mkdir()
        (folder / "frames" / "0.jpg").write_bytes(b"")
    assert {path.name for path in study.path.parent.iterdir()} == {"study.db", "study.db-wal", "study.db-shm"}
    assert modes(tmp_path) == expected
    study.close()


def test_a_study_and_its_report_are_private_and_a_service_can_read_a_release(bundle, video, tmp_path):
    hanet("install", bundle.path, "--into", tmp_path / "installed", "--unverified")
    hanet("scan", tmp_path / "installed" / "current", video, "--out", tmp_path / "study")
    write_report(Study(tmp_path / "study"), tmp_path / "study" / "report.html")
    assert modes(tmp_path / "study") == {0o600}
    assert modes(tmp_path / "installed") == {0o755, 0o644}


def test_a_bundle_stays_readable_by_a_service(checkpoint, tmp_path):
    hanet("export", checkpoint, "--out", tmp_path / "models" / "bundle")
    assert modes(tmp_path) == {0o755, 0o644}


def test_neither_a_command_nor_its_children_can_leave_their_memory_in_a_core_dump():
    code = """
import os, hanet.cli.main as cli
cli.app = lambda **_: os.system("ulimit -Hc; cat /proc/self/coredump_filter")
cli.main()
"""
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert said.stdout.split() == ["0", "00000000"]
