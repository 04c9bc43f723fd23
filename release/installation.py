"""`install` and `rollback`: a folder of releases, and one link that says which of them runs.

A release is whole and on the disk before the link is replaced, and that is one rename. So at any moment the link leads
to a release that has passed its checks.
"""

import os
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..edge import Bundle, CheckFailedError, Crop, HanetError, Progress, Reading
from ..edge.bundle.folder import CURRENT, RELEASES, write_manifest
from ..edge.bundle.signature import check_files, check_manifest, is_signed
from ..edge.core.files import staged_folder, write_atomically
from ..edge.core.locks import locked
from ..edge.inference.engines import candidates
from ..edge.inference.policy import Policy
from ..edge.pipeline.plan import resolve_plan
from ..evaluation.labels import LabelledSet
from ..evaluation.verification import verify
from .self_test import require_self_test


@dataclass(frozen=True)
class Acceptance:
    """What a release must pass on this device."""

    policy: Policy = field(default_factory=Policy)
    backend: str = "auto"
    precision: str = "auto"
    gate: LabelledSet | None = None
    crop: Crop | None = None


@dataclass(frozen=True)
class Switch:
    release: str
    previous: str | None
    engine: str
    standing: str
    warnings: list[str]


def _checked_signature(bundle: Bundle, policy: Policy) -> list[str]:
    signer = policy.signer(bundle)
    if is_signed(bundle) and not signer:
        check_manifest(bundle)
    check_files(bundle)
    return [] if signer else ["no signature was checked: give --trust PUBLIC_KEY"]


def _accepted(bundle: Bundle, wanted: Acceptance, progress: Progress) -> tuple[str, str]:
    if wanted.gate:
        gate = verify(
            bundle, wanted.gate, backend=wanted.backend, precision=wanted.precision, crop=wanted.crop, progress=progress
        )
        if gate.verdict != "pass":
            raise CheckFailedError(f"{gate.spec} did not pass the gate: {'; '.join(gate.comparison.reasons)}")
    # Whether a verdict that came with the bundle holds is known only once its engine has been built again.
    passed = {verdict.key for verdict in bundle.manifest.verdicts if verdict.verdict == "pass"}
    for each in candidates(bundle, wanted.backend, wanted.precision):
        if (each.graph_sha256, each.backend.name, each.backend.processor()) in passed:
            each.built(progress)
    plan = resolve_plan(
        bundle,
        reading=Reading(crop=wanted.crop),
        policy=wanted.policy,
        progress=progress,
        backend=wanted.backend,
        precision=wanted.precision,
    )
    for each in plan.engines:
        require_self_test(each)
    return str(plan.engine), plan.standing


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _link(link: Path, target: str) -> None:
    (staged := link.with_name(f".{link.name}.partial")).unlink(missing_ok=True)
    staged.symlink_to(target)
    staged.replace(link)
    _sync(link.parent)


def _target(link: Path) -> str | None:
    return link.readlink().name if link.is_symlink() else None


def _with_key(wanted: Acceptance, folder: Path, release: str | None) -> Acceptance:
    """Each release keeps the key that it was checked with, so one rename switches both."""
    if wanted.policy.trust or not (key := folder / RELEASES / f"{release}.pub").exists():
        return wanted
    return replace(wanted, policy=replace(wanted.policy, trust=key))


def install(bundle: Bundle, folder: Path, wanted: Acceptance, progress: Progress) -> Switch:
    """No signature covers an engine, so those that came with the bundle are left behind, and built here."""
    releases, wanted = folder / RELEASES, _with_key(wanted, folder, _target(folder / CURRENT))
    if folder.exists() and not releases.is_dir() and (not folder.is_dir() or any(folder.iterdir())):
        raise HanetError(f"{folder} holds other files than releases: give --into a new or an empty folder")
    if folder.resolve().is_relative_to(bundle.path.resolve()):
        raise HanetError(f"{folder} is inside the bundle: give --into another folder")
    _checked_signature(bundle, wanted.policy)
    releases.mkdir(parents=True, exist_ok=True)
    with locked(folder, f"another install or rollback is changing {folder}"):
        for abandoned in releases.glob(".*.partial"):
            abandoned.unlink() if abandoned.is_symlink() else shutil.rmtree(abandoned)
        number = 1 + max((int(path.name[:4]) for path in releases.glob("[0-9]" * 4 + "-*")), default=0)
        name, previous = f"{number:04}-{bundle.manifest.model_sha256[:12]}", _target(folder / CURRENT)
        with staged_folder(releases / name, public=True) as staged:
            left_behind = shutil.ignore_patterns(".*", "engines")
            shutil.copytree(bundle.path, staged, dirs_exist_ok=True, copy_function=shutil.copyfile, ignore=left_behind)
            for part in (staged, *staged.glob("screen-*")):
                part.chmod(0o755)  # It may have come from a medium that cannot be written.
                write_manifest(part, Bundle(part).manifest.model_copy(update={"engines": ()}))
            warnings = _checked_signature(copy := Bundle(staged), wanted.policy)
            engine, standing = _accepted(copy, wanted, progress)
            _sync(staged, *staged.rglob("*"))
        _sync(releases)
        if previous:
            _link(releases / f"{name}.previous", previous)
        if wanted.policy.trust:
            write_atomically(releases / f"{name}.pub", Path(wanted.policy.trust).read_bytes(), public=True)
        _link(folder / CURRENT, f"{RELEASES}/{name}")
    return Switch(name, previous, engine, standing, copy.manifest.warnings + warnings)


def rollback(folder: Path, wanted: Acceptance, progress: Progress) -> Switch:
    """To the release that ran when the present one was installed, if that still passes its checks."""
    if not (folder / CURRENT).is_symlink():
        raise HanetError(f"nothing is installed in {folder}: give the folder that `hanet install --into` was given")
    with locked(folder, f"another install or rollback is changing {folder}"):
        present = _target(folder / CURRENT)
        if not (earlier := _target(folder / RELEASES / f"{present}.previous")):
            raise HanetError(f"{present} is the first release in {folder}, so there is none to go back to")
        bundle, wanted = Bundle(folder / RELEASES / earlier), _with_key(wanted, folder, earlier)
        warnings = _checked_signature(bundle, wanted.policy)
        engine, standing = _accepted(bundle, wanted, progress)
        _link(folder / CURRENT, f"{RELEASES}/{earlier}")
    return Switch(earlier, present, engine, standing, bundle.manifest.warnings + warnings)
