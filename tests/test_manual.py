"""The manual's commands and examples really run."""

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
from hanet.evaluation.synthetic import SyntheticStudy, write_labelled_set

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NAMESPACE = "unshare", "--map-root-user", "--net"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    return [
        shlex.split(line, comments=True)
        for block in blocks(page, "sh")
        for line in block.replace("\\\n", " ").splitlines()
    ]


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
    assert list(given) == ["demo", "test", "deploy", "stream", "report", "bench"]
    # Without `CI`, in which OpenVINO is silent anyway, and without any proxy.
    environment = {"PATH": f"{programs}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    driver = [*NAMESPACE, sys.executable, ROOT / "tests/support/offline.py", json.dumps(list(given.values()))]
    result = json.loads(subprocess.check_output(driver, cwd=tmp_path, env=environment))
    runs = dict(zip(given, result["runs"], strict=True))
    assert {name: run["said"][-2000:] for name, run in runs.items() if run["status"]} == {}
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
    assert len(examples) == 4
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
