"""What a command prints and writes, and what it must leave alone."""

import errno
import json
import time
from importlib.metadata import version
from pathlib import Path

import pytest
from tools import hanet, hanet_json, snapshot

from hanet.cli.terminal import Terminal
from hanet.edge import Study
from hanet.edge.backends.onnxruntime import OnnxRuntimeBackend
from hanet.edge.core.files import staged_folder, write_atomically
from hanet.edge.study.changes import DecisionChange
from hanet.edge.web.page_state import PageState


def test_what_a_library_prints_stays_out_of_the_json(bundle, monkeypatch):
    def noisy(self, model, engine):
        print("*************** EP Error ***************")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(OnnxRuntimeBackend, "write_engine", noisy)
    error = json.loads(hanet("build", bundle.path, "--backend=onnxruntime", "--json", status=2).stdout)["error"]
    assert error.startswith(f"{bundle.path}/engines/onnxruntime-int8")
    assert error.endswith(".onnx: No space left on device")


def test_an_error_names_the_real_path_and_not_its_temporary_one(tmp_path):
    with pytest.raises(FileNotFoundError) as raised:
        write_atomically(tmp_path / "gone" / "a.json", b"")
    assert raised.value.filename == str(tmp_path / "gone" / "a.json")
    with pytest.raises(FileNotFoundError) as raised, staged_folder(tmp_path / "bundle") as folder:
        write_atomically(folder / "gone" / "a.json", b"")
    assert raised.value.filename == str(tmp_path / "bundle" / "gone" / "a.json")


@pytest.mark.parametrize("suffix", [".html", ".csv", ".json"])
def test_a_report_replaces_an_earlier_one_and_nothing_else(suffix, tmp_path):
    command = "report", Study.create(tmp_path / "study").path.parent, "--out", tmp_path / "out" / "notes.html"
    hanet(*command)
    hanet(*command)
    Path(command[-1]).with_suffix(suffix).write_text("a year of work")
    before = snapshot(tmp_path / "out")
    assert f"notes{suffix} exists" in hanet(*command, status=2).stderr
    assert snapshot(tmp_path / "out") == before


def test_a_self_test_overwrites_no_other_file(tmp_path):
    (tmp_path / "notes.json").write_text("{}")
    assert "notes.json exists" in hanet("doctor", "--self-test", "--out", tmp_path / "notes.json", status=2).stderr


def test_the_version():
    assert hanet("--version").stdout == f"hanet-edge {version('hanet-edge')}\n"


def test_info_says_what_is_left_to_do(float_bundle, video, tmp_path):
    steps = [line.split()[1] for line in hanet_json("info", float_bundle.path)["left_to_do"]]
    assert steps == ["calibrate", "tune", "verify"]
    said = hanet("scan", float_bundle.path, video, "--out", tmp_path / "study").stdout
    assert "warning: this engine is unverified: it has not passed hanet verify" in said
    hanet("report", tmp_path / "study")
    assert hanet("info", tmp_path / "study").stdout.endswith(f"3 findings, run: hanet review {tmp_path / 'study'}\n")
    mark = {"key": "k", "made": 1, "subject": 1, "value": "confirmed", "frame_index": 0, "last_index": 0}
    PageState(Study(tmp_path / "study")).change(DecisionChange(kind="decision", **mark))
    assert "To bring the report up to date, run: hanet report" in hanet("info", tmp_path / "study").stdout
    hanet("report", tmp_path / "study")
    assert "hanet report" not in hanet("info", tmp_path / "study").stdout
    assert "neither a bundle nor a study" in hanet("info", float_bundle.path / "engines", status=2).stderr


def test_a_report_that_was_written_while_frames_still_came_is_out_of_date(station, tmp_path):
    hanet("report", tmp_path / "study")
    station.finding(0.9)
    station.end()
    assert "To bring the report up to date" in hanet("info", tmp_path / "study").stdout


def test_progress_in_a_log_is_one_line_a_step(capsys):
    assert list(Terminal(as_json=False).track(range(100), "Counting", 100)) == list(range(100))
    assert capsys.readouterr().err == "Counting...\n"


def awaited(capsys, words):
    said, deadline = "", time.monotonic() + 30
    while words not in said:
        assert time.monotonic() < deadline, said
        time.sleep(0.01)
        said += capsys.readouterr().err


def test_a_log_hears_how_far_a_long_step_is_until_the_command_rests(capsys, monkeypatch):
    monkeypatch.setattr("hanet.cli.terminal.QUIET_IN_A_LOG_S", 0.02)
    with (terminal := Terminal(as_json=True)).working():
        for number in terminal.track(range(5), "Counting", 5):
            if number == 3:
                awaited(capsys, "  Counting: 3 of 5")
        awaited(capsys, "  Still working, after ")
        terminal.rest()
        time.sleep(0.2)
        capsys.readouterr()
        time.sleep(0.2)
        assert capsys.readouterr() == ("", "")


def test_a_terminal_keeps_a_steps_bar_after_a_step_inside_it(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    terminal = Terminal(as_json=False)
    for number in terminal.track(range(2), "Outer", 2):
        assert list(terminal.track("abc", "Inner", 3)) == ["a", "b", "c"]
        if number:
            capsys.readouterr()
            awaited(capsys, "1/2")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--precision=fp32"], "--precision:"),
        (["--sample", "--skip-missing", "--fps=4"], "--sample and --skip-missing:"),
    ],
)
def test_tuning_on_frames_names_the_options_that_it_cannot_use(options, named, float_bundle, sets):
    assert f"leave out {named}" in hanet("tune", float_bundle.path, sets["tune"], *options, status=2).stderr
