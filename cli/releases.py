"""`hanet sign`, `install` and `rollback`."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..edge import Bundle
from ..edge.bundle.signature import SIGNATURE, sign
from ..evaluation.labels import read_labels
from ..release.installation import Acceptance, Switch, install, rollback
from .command import command
from .options import BundlePath, CropOption, Labels, PolicyOption, TargetOption
from .terminal import Terminal


@command("hanet sign bundle --key release.key")
def sign_command(
    terminal: Terminal,
    bundle: BundlePath,
    key: Annotated[Path, Option(metavar="PEM", help="An elliptic-curve private key.")],
) -> None:
    """Sign all that decides a flag. An encrypted key's password goes in `HANET_KEY_PASSWORD`."""
    sign(opened := Bundle(bundle), key, os.environ.get("HANET_KEY_PASSWORD") or None)
    warnings = opened.manifest.warnings + ([] if opened.manifest.threshold else ["untuned"])
    terminal.warn(warnings)
    terminal.say(
        f"Signed {opened.manifest.title}, with the threshold {opened.threshold:.4g}: {opened.path / SIGNATURE}"
    )
    terminal.result({"signature": str(opened.path / SIGNATURE), "threshold": opened.threshold, "warnings": warnings})


def _show_switch(terminal: Terminal, folder: Path, switch: Switch) -> None:
    terminal.warn(switch.warnings)
    instead = f", in the place of {switch.previous}" if switch.previous else ""
    terminal.say(f"{folder} now runs the release {switch.release}{instead}.")
    terminal.say(f"Its engine, {switch.engine}, has passed its self-test, and is {switch.standing}.")
    terminal.result({"bundle": str(folder), **asdict(switch)})


@command("hanet install bundle --into /opt/hanet/model --trust release.pub")
def install_command(
    terminal: Terminal,
    bundle: BundlePath,
    into: Annotated[Path, Option(metavar="DIR", help="The folder of releases. Runs are given it as their BUNDLE.")],
    policy: PolicyOption,
    target: TargetOption,
    labels: Labels,
    crop: CropOption,
    verify: Annotated[Path | None, Option(metavar="DATA", help="Also pass the gate here, on these frames.")] = None,
) -> None:
    """Switch to a bundle, once it and its engine are checked. A running examination keeps its own."""
    wanted = Acceptance(policy, **target, gate=read_labels(verify, labels) if verify else None, crop=crop)
    _show_switch(terminal, into, install(Bundle(bundle), into, wanted, terminal))


@command("hanet rollback /opt/hanet/model")
def rollback_command(
    terminal: Terminal,
    folder: Annotated[Path, Argument(metavar="DIR", help="The folder of releases.")],
    policy: PolicyOption,
    target: TargetOption,
    crop: CropOption,
) -> None:
    """Switch back to the release before the present one."""
    _show_switch(terminal, folder, rollback(folder, Acceptance(policy, **target, crop=crop), terminal))
