"""The manual's commands and examples really run, and print what it shows."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from PIL import Image
from tools import hanet, write_three_classes

from hanet.cli.main import app
from hanet.evaluation.synthetic import SyntheticStudy, write_labelled_set, write_recordings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASES = ROOT / "docs/releases.md"
NAMESPACE = "unshare", "--map-root-user", "--net"
IN_THE_README = ["demo", "test", "deploy", "stream", "report", "bench"]
IN_ORDER = ["doctor", "data", "export", "calibrate", "tune", "verify", "info", "scan", "evaluate"]
"""The other commands whose output the manual shows. Each finds the bundle as those before it left it."""
MAY_DIFFER = {
    r"(?<= on ).*?\(\w+: [\w ]*\)": "PROCESSOR",
    r"(openvino|onnxruntime)( INT8| FP32|(?=\.$))": "ENGINE",
    r" \(synthetic model\)": "",
    r"thresholds [\d.]+ for .*": "threshold 0",  # There is one for each flagged class.
    r"[\w./-]*(/[\w.-]*\w|\.(csv|onnx))": "PATH",
    r"[-+]?\d([\w.:-]*\w)?": "0",
    r"(?<=0 )([a-z]+)s\b": r"\1",  # A plural goes with its number.
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands_in(block):
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()]


def commands(page):
    return [command for block in blocks(page, "sh") for command in commands_in(block)]


def steps(page):
    """Each block of commands, and the output block just below it, which is that of its last command."""
    found = re.findall(r"```sh\n((?:(?!```).*\n)+)```\n(?:```text\n((?s:.*?))```)?", page.read_text())
    return [(commands_in(above), shown) for above, shown in found]


def outputs(names):
    """The output blocks of these commands, but for the page of releases, which is run from top to bottom."""
    found = [(above[-1], shown) for page in PAGES if page != RELEASES for above, shown in steps(page) if shown]
    return [(command, shown) for name in names for command, shown in found if command[1] == name]


def form(line):
    for pattern, anything in MAY_DIFFER.items():
        line = re.sub(pattern, anything, line)
    return line.split()


def not_said(shown, said):
    """An output block is an excerpt: whole lines of the real output, in their order."""
    real = map(form, said.splitlines())
    return [line for line in shown.splitlines() if form(line) not in real]


def test_an_output_may_differ_in_its_figures_and_not_in_its_words():
    shown = "PASS: openvino INT8 on AMD EPYC (x86_64: avx2), at 0.19\nWrote 1 file to a/0001-f29f.html."
    said = "PASS: openvino INT8 on Intel(R) Xeon(R) (x86_64: avx2 avx512f), at 0.5\nMore.\nWrote 12 files to /b/c.html."
    assert not not_said(shown, said)
    for word, other in (("PASS", "FAIL"), (", at", ", over"), ("files", "frames"), ("c.html.", "c.html. Done.")):
        assert not_said(shown, said.replace(word, other))
    assert not_said(shown, "\n".join(reversed(said.splitlines())))


def test_every_output_block_is_one_that_a_test_produces():
    languages = [name for page in PAGES for name in re.findall(r"^ *```(.*)", page.read_text(), re.MULTILINE)[::2]]
    assert set(languages) <= {"sh", "text", "python", "csv", "toml", "ini", "pbtxt"}
    of_a_release = sum(bool(shown) for _, shown in steps(RELEASES))
    assert len(outputs(IN_THE_README + IN_ORDER)) + of_a_release == languages.count("text")


def test_a_release_goes_from_deploy_to_rollback_as_its_page_shows(calibrated, study, video, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    write_labelled_set(tmp_path, 14, 14, 16, study.size)
    Path("model.pt").symlink_to(calibrated.path)  # The README's test deploys a model's own file.
    Path("exam.mp4").symlink_to(video)
    for block, shown in steps(RELEASES):
        for program, *words in block:
            if "next-bundle" in words:
                shutil.copytree("bundle", "next-bundle")
            here = [word.lstrip("/") for word in words] + ["--sensitivity=0.99"] * (words[0] == "deploy")
            said = hanet(*here).output if program == "hanet" else subprocess.check_output([program, *here], text=True)
        assert not not_said(shown, said), said
    assert {path.stat().st_mode & 0o077 for path in Path("gate").rglob("*")} == {0}
    deployed, *installed = (json.loads(path.read_text()) for path in sorted(Path().glob("**/release-*.json")))
    assert [record["data"] for record in installed] == [deployed["data"]] * 2
    whole = hanet("verify", "opt/hanet/model", "labels.csv", "--json")
    assert "takes its recorded part" in whole.stderr
    assert json.loads(whole.stdout)["frames_sha256"] == deployed["data"]["verify"]["sha256"]


def test_the_manuals_other_commands_print_what_it_shows(bundle, sets, study, video, tmp_path, monkeypatch):
    """They run as they are written, but with absolute paths moved into the test's folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    for name, labels in {"train.csv": sets["calibration"], "val.csv": sets["tune"], "test.csv": sets["verify"]}.items():
        Path(name).write_text(labels.read_text().replace("frames/", f"{labels.parent}/frames/"))
    Path("exam.mp4").symlink_to(video)
    write_three_classes(bundle, "model.onnx")
    write_recordings(tmp_path, (SyntheticStudy(seed, 40, size=study.size, ulcer_every=20) for seed in (1, 2)))
    Path("ulcers.csv").rename("lesions.csv")
    more = {
        "export": ["--classes", "normal,ulcer,bleed"],
        "calibrate": ["--frames", 32],
        "tune": ["--sensitivity", 0.99],
    }
    for (_, name, *words), shown in outputs(IN_ORDER):
        here = [word.lstrip("/") for word in words]
        said = hanet(name, *here, *more.get(name, []), status=2 if shown.startswith("error") else 0).output
        assert not not_said(shown, said), said


@pytest.mark.long
def test_the_readmes_commands_run_and_open_no_connection_but_to_the_page(exported, study, tmp_path):
    if not shutil.which("unshare") or subprocess.run([*NAMESPACE, "true"], check=False).returncode:
        pytest.skip("a network namespace cannot be made here")
    write_three_classes(exported, tmp_path / "model.onnx")
    write_labelled_set(tmp_path, 14, 12, 16, study.size)
    SyntheticStudy(3, 6, size=study.size, ulcer_every=0).write_video(tmp_path / "exam.mp4")
    programs = Path(sys.executable).parent
    installed = ["--file", str(ROOT / "Makefile"), f"BIN={programs}"]
    more = {
        "demo": [*installed, "--old-file", ".venv/installed-demo"],
        "test": [*installed, "--old-file", ".venv/installed", "--dry-run"],
        "bench": ["--frames=1", "--fps=50"],
    }  # This is `make test`.
    given = {command[1]: command + more.get(command[1], []) for command in commands(ROOT / "README.md")}
    assert list(given) == IN_THE_README
    # Without `CI`, in which OpenVINO is silent anyway, and without any proxy.
    environment = {"PATH": f"{programs}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    driver = [*NAMESPACE, sys.executable, ROOT / "tests/support/offline.py", json.dumps(list(given.values()))]
    result = json.loads(subprocess.check_output(driver, cwd=tmp_path, env=environment))
    runs = dict(zip(given, result["runs"], strict=True))
    assert {name: run["said"][-2000:] for name, run in runs.items() if run["status"]} == {}
    for (_, name, *_), shown in outputs(IN_THE_README):
        assert not not_said(shown, runs[name]["said"]), runs[name]["said"]
    assert "NOT JUDGED: bleed." in runs["deploy"]["said"].split("PASS")[-1]
    assert "Flagged 4 of the 4 synthetic ulcers" in runs["demo"]["said"]
    assert "synthetic model" in (tmp_path / "hanet-demo/study/report.html").read_text()
    assert ("pytest" in runs["test"]["said"], "NOT CONNECTED" in runs["stream"]["said"]) == (True, True)
    # The test's own two: to the page's address, and to the study's, where that leads.
    assert result["counted"] == {"unroutable": 0, "datagrams": 0, "connections": 2}
    assert result["with_one_attempt"]["unroutable"] == 1


def test_the_python_examples_run(bundle, checkpoint, sets, study, video, tmp_path, monkeypatch):
    for name, path in {
        "exam.mp4": video,
        "model.safetensors": checkpoint,
        **{n: s.parent for n, s in sets.items()},
    }.items():
        (tmp_path / name).symlink_to(path)
    Image.fromarray(list(study)[study.lesions[-1][1]]).save(tmp_path / "ulcer.jpg", quality=95)
    monkeypatch.chdir(bundle.path.parent)
    examples = [example for page in PAGES for example in blocks(page, "python")]
    assert len(examples) == 5
    for example in examples:
        exec(example, {})


def tree(command, *words):
    yield words, command
    for name, child in getattr(command, "commands", {}).items():
        yield from tree(child, *words, name)


COMMANDS = dict(tree(typer.main.get_command(app)))


def assert_parses(line):
    words = next(words for words in (tuple(line[1:3]), tuple(line[1:2])) if words in COMMANDS)
    assert COMMANDS[words].make_context("hanet", line[1 + len(words) :]).params


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_each_help_shows_an_example_that_parses(words, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 300)
    example = re.search(r"Example: (hanet .*)", re.sub(r"\x1b\[[\d;]*m", "", hanet(*words, "--help").stdout))[1]
    assert tuple(example.split()[1 : 1 + len(words)]) == words
    assert_parses(shlex.split(example))


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_no_help_loses_a_character_to_markdown(words, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 300)
    shown = re.sub(r"\x1b\[[\d;]*m", "", hanet(*words, "--help").stdout)
    for parameter in COMMANDS[words].params:
        assert (getattr(parameter, "help", None) or "").replace("`", "") in shown


def test_the_manuals_commands_parse_and_its_links_lead_somewhere():
    lines = [line for page in PAGES for line in commands(page) if line[0] == "hanet"]
    assert len(lines) > 40
    for line in lines:
        assert_parses(line)
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (
                page.name,
                anchor,
            )
