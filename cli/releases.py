"""`hanet sign`, `install`, `rollback` and `handover`."""

import os
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..edge import Bundle, Reading
from ..edge.bundle.signature import SIGNATURE, sign
from ..release.acceptance import Acceptance
from ..release.gate import Gate
from ..release.installation import Switch, install, rollback
from .command import command
from .deploy import show_gates
from .options import BundlePath, CropOption, Fps, Lesions, NewFolder, PolicyOption, Scoring, TargetOption
from .terminal import Terminal, thresholds_in_words


@command("hanet sign bundle --key release.key")
def sign_command(
    terminal: Terminal,
    bundle: BundlePath,
    key: Annotated[Path, Option(metavar="PEM", help="An elliptic-curve private key.")],
) -> None:
    """Sign all that decides a flag. An encrypted key's password goes in `HANET_KEY_PASSWORD`."""
    sign(opened := Bundle(bundle).whole, key, os.environ.get("HANET_KEY_PASSWORD") or None)
    manifests = [model.manifest for model in opened.models]
    warnings = opened.warnings + ([] if all(each.threshold for each in manifests) else ["untuned"])
    if any({verdict.verdict for verdict in each.verdicts} == {"fail"} for each in manifests):
        warnings.append("it has failed the gate, so no device will install it")
    thresholds = {c: t for each in manifests for c, t in each.readout.thresholds_at(each.own_threshold).items()}
    threshold, titles = manifests[0].own_threshold, " and ".join(each.title for each in manifests)
    terminal.warn(warnings)
    terminal.say(f"Signed {titles}, with {thresholds_in_words(threshold, thresholds)}: {opened.path / SIGNATURE}")
    facts = {"threshold": threshold, "thresholds": thresholds, "warnings": warnings}
    terminal.result({"signature": str(opened.path / SIGNATURE), **facts})


@command("hanet handover bundle --out engine")
def handover_command(
    terminal: Terminal,
    bundle: BundlePath,
    out: NewFolder,
    target: TargetOption,
    policy: PolicyOption,
    crop: CropOption,
    fps: Fps = 2.0,
) -> None:
    """Write the verified engine for your own program. A contract and test frames go with it."""
    from ..release.handover import CONTRACT, handover

    contract = handover(Bundle(bundle), out, target, Reading(fps, crop), policy, terminal)
    for each in contract.get("models", [contract]):
        file, backend, precision, processor = map(each["engine"].get, ("file", "backend", "precision", "processor"))
        terminal.warn(each["warnings"])
        terminal.say(f"Wrote {out / each.get('folder', '') / file}: {backend} {precision.upper()} on {processor}.")
    terminal.say(
        f"Its tensors, threshold and test frames are in {out / CONTRACT}.\n"
        "Next, score the gate's frames in your program, and judge those scores with `hanet verify --scores`."
    )
    terminal.result(contract)


def _show_switch(terminal: Terminal, folder: Path, switch: Switch) -> None:
    for line in switch.compared:
        terminal.say(line)
    terminal.warn(switch.warnings)
    instead = f", in the place of {switch.previous}" if switch.previous else ""
    terminal.say(f"{folder} now runs the release {switch.release}{instead}.")
    terminal.say(f"Its engine, {switch.engine}, has passed its self-test, and is {switch.standing}.")
    for record in switch.records:
        terminal.say(f"Release record: {record}")
    terminal.result({"bundle": str(folder), **asdict(switch)})


@command("hanet install bundle --into /opt/hanet/model --trust release.pub --verify test.csv")
def install_command(
    terminal: Terminal,
    bundle: BundlePath,
    into: Annotated[Path, Option(metavar="DIR", help="The folder of releases. Runs are given it as their BUNDLE.")],
    policy: PolicyOption,
    scoring: Scoring,
    lesions: Lesions,
    verify: Annotated[
        list[Path] | None, Option(metavar="DATA", help="Labelled frames or recordings to gate on here. Repeatable.")
    ] = None,
    unverified: Annotated[
        bool, Option("--unverified", help="Install without a pass here, unless it has failed.")
    ] = False,
    allow_worse: Annotated[
        bool, Option("--allow-worse", help="Install even if it is clearly worse than the present release.")
    ] = False,
) -> None:
    """Switch to a bundle, once it meets its criteria here. A running examination keeps its own."""
    gates = [Gate(data, scoring, lesions) for data in verify or ()]
    wanted = Acceptance(policy, scoring.backend, scoring.precision, scoring.reading, gates, unverified, allow_worse)
    _show_switch(terminal, into, install(Bundle(bundle), into, wanted, terminal, partial(show_gates, terminal)))


@command("hanet rollback /opt/hanet/model")
def rollback_command(
    terminal: Terminal,
    folder: Annotated[Path, Argument(metavar="DIR", help="The folder of releases.")],
    policy: PolicyOption,
    target: TargetOption,
    crop: CropOption,
) -> None:
    """Switch back to the release before the present one."""
    _show_switch(terminal, folder, rollback(folder, Acceptance(policy, **target, reading=Reading(crop=crop)), terminal))
