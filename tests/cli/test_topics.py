"""The help is a map: every command and option is under a heading, with the usual few first."""

import re

import pytest
import typer
from tools import hanet

from hanet.cli import topics
from hanet.cli.main import app

ROOT = typer.main.get_command(app)
LEAVES = [leaf for command in ROOT.commands.values() for leaf in getattr(command, "commands", {0: command}).values()]


def options(command):
    return [each for each in command.params if each.param_type_name == "option"]


def named(table):
    return " ".join(table.values()).split()


def shown(monkeypatch, *words):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 80)
    return re.sub(r"\x1b\[[\d;]*m", "", hanet(*words, "--help").stdout)


def test_every_command_has_one_line_under_one_heading(monkeypatch):
    text = shown(monkeypatch)
    assert re.findall(r"─ (.*?) ─", text) == ["Options", *topics.COMMANDS]
    rows = re.findall(r"^│ (\S*)", text, re.MULTILINE)
    assert rows == ["--version", "--help", *named(topics.COMMANDS)]
    assert rows[2:8] == ["demo", "deploy", "stream", "scan", "review", "report"]


@pytest.mark.parametrize("command", LEAVES, ids=lambda command: command.name)
def test_many_options_are_all_under_headings(command):
    headings = [each.rich_help_panel for each in options(command)]
    assert len(headings) <= topics.FEW_OPTIONS or (all(headings) and headings.count(topics.USUAL) <= 6)


def test_no_heading_names_an_option_that_does_not_exist():
    assert set(named(topics.SHARED_OPTIONS)) <= {each.name for command in LEAVES for each in options(command)}
    for name, table in topics.OWN_OPTIONS.items():
        assert set(named(table)) <= {each.name for leaf in LEAVES if leaf.name == name for each in options(leaf)}


@pytest.mark.parametrize("name", ROOT.commands)
def test_nothing_is_cut_off_at_80_columns(name, monkeypatch):
    assert "…" not in shown(monkeypatch, name)


def test_the_usual_options_of_deploy_come_first(monkeypatch):
    listed = re.findall(r"^│ (--\S+)", shown(monkeypatch, "deploy"), re.MULTILINE)
    assert listed[:4] == ["--out", "--sensitivity", "--preprocessing", "--help"]
