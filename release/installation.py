"""`install` and `rollback`: a folder of releases, and one link that says which of them runs.

A release is whole and on the disk before the link is replaced, and that is one rename. So at any moment the link leads
to a release that has passed its checks.
"""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..edge import Bundle, CheckFailedError, HanetError, Policy, Progress
from ..edge.bundle.folder import CURRENT, KEYED, RELEASES, write_manifest
from ..edge.bundle.manifest import Used
from ..edge.bundle.signature import check_files, check_manifest, is_signed
from ..edge.core.errors import listing
from ..edge.core.files import naming, sha256_text, write_atomically
from ..edge.core.locks import locked
from ..edge.imaging.frames import crop_text
from ..edge.inference.engines import candidates
from ..edge.pipeline.plan import Plan, each_once, standing_of
from ..evaluation.verification import Verification
from .acceptance import Acceptance, rebuild_passed_engines, unfailed_plan
from .gate import read_gates
from .history import HistoryEntry, failures_here, linked, previous_of, read_history, releases_in, write_history
from .self_test import require_self_test
from .succession import no_longer_flagged
from .trial import RECORDS, ReleaseTrial


@dataclass(frozen=True)
class Switch:
    release: str
    previous: str | None
    engine: str
    standing: str
    warnings: list[str]
    compared: list[str] = field(default_factory=list)
    """With the release that it replaces."""
    record_html: str | None = None
    record_json: str | None = None
    record_csv: str | None = None
    """Those three are of the first model that was gated."""
    records: list[str] = field(default_factory=list)
    verifications: list[dict[str, Any]] = field(default_factory=list)


def _checked_signature(bundle: Bundle, policy: Policy) -> list[str]:
    signer = policy.signer(bundle)
    if is_signed(bundle) and not signer:
        check_manifest(bundle)
    check_files(bundle)
    return [] if signer else ["no signature was checked: give --trust PUBLIC_KEY"]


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


def _with_key(wanted: Acceptance, folder: Path, release: str | None) -> Acceptance:
    """Each release keeps the key that it was checked with, so one rename switches both."""
    key = folder / RELEASES / f"{release}.pub"
    if wanted.policy.trust or not (key.exists() or (folder / RELEASES / str(release) / KEYED).exists()):
        return wanted
    if not key.exists():
        raise HanetError(f"{key} is missing, and {release} was installed with it: put it back, or give --trust")
    return replace(wanted, policy=replace(wanted.policy, trust=key))


@contextmanager
def _staged(bundle: Bundle, release: Path) -> Iterator[Bundle]:
    """A copy that has the release's name, and is as read-only, so that it is judged just as it will run.

    No signature covers an engine, so those that came with the bundle are left behind, and built here.
    """
    for abandoned in release.parent.glob(".*.partial"):
        shutil.rmtree(abandoned) if abandoned.is_dir() and not abandoned.is_symlink() else abandoned.unlink()
    scratch = release.with_name(f".{release.name}.partial")
    staged, left_behind = scratch / RELEASES / release.name, shutil.ignore_patterns(".*", "engines")
    try:
        with naming(release, staged):
            shutil.copytree(bundle.path, staged, copy_function=shutil.copyfile, ignore=left_behind)
            for part in (staged, *filter(Path.is_dir, staged.rglob("*"))):
                part.chmod(0o755)  # It may have come from a medium that cannot be written.
            for part in (*(model.path for model in Bundle(staged).models), *staged.rglob("screen-" + "[0-9a-f]" * 16)):
                write_manifest(part, Bundle(part).manifest.model_copy(update={"engines": ()}))
            yield Bundle(staged)
            _sync(staged, *staged.rglob("*"))
            staged.replace(release)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    _sync(release.parent)


def _warnings(plans: Sequence[Plan], wanted: Acceptance) -> Iterator[str]:
    for plan in plans:
        yield from (*plan.bundle.warnings, *([] if plan.tuning else ["untuned"]), *plan.stage_warnings)
        if plan.passes and (crop := crop_text(plan.reading.crop)):
            yield f"it is verified only for runs that are given --crop {crop}"
        if not {wanted.backend, wanted.precision} <= {"auto", plan.engine.backend.name, plan.engine.precision}:
            yield f"the engine that was named has not passed here, so a run with no options takes {plan.engine}"


def _ran(*plans: Plan) -> dict[str, Any]:
    return {"engine": each_once(plan.engine for plan in plans), "standing": standing_of(plans)}


def _next_name(bundle: Bundle, folder: Path, history: list[HistoryEntry]) -> str:
    """Studies name their release, so the number of one that was deleted is not used again."""
    taken = [path.name for path in releases_in(folder)] + [each.release for each in history if each.action != "refusal"]
    digest = sha256_text(*map(str, bundle.model_hashes.values()))
    return f"{1 + max((int(name[:4]) for name in taken), default=0):04}-{digest[:12]}"


def _check_folder(folder: Path, bundle: Bundle) -> None:
    if folder.exists() and not (folder / RELEASES).is_dir() and (not folder.is_dir() or any(folder.iterdir())):
        raise HanetError(f"{folder} holds other files than releases: give --into a new or an empty folder")
    if folder.resolve().is_relative_to(bundle.path.resolve()):
        raise HanetError(f"{folder} is inside the bundle: give --into another folder")


def _recall_failures(bundle: Bundle, folder: Path, history: list[HistoryEntry]) -> None:
    for failure in failures_here(folder, history, bundle.manifest):
        if failure not in bundle.manifest.verdicts:
            bundle.store_verdict(failure, Used())


def install(
    bundle: Bundle,
    folder: Path,
    wanted: Acceptance,
    progress: Progress,
    show: Callable[[Sequence[Verification]], None] = lambda gates: None,
) -> Switch:
    """`show` is given the gates as soon as they have run. Their record is written whether or not it is installed."""
    releases = folder / RELEASES
    _check_folder(folder, bundle)
    _checked_signature(bundle, _with_key(wanted, folder, linked(folder / CURRENT)).policy)
    for model in bundle.models:
        next(candidates(model, wanted.backend, wanted.precision))
    cache = folder / RECORDS / "scores"
    gates = [replace(gate, scoring=replace(gate.scoring, cache=gate.scoring.cache or cache)) for gate in wanted.gates]
    read = read_gates(bundle, gates, progress)
    releases.mkdir(parents=True, exist_ok=True)
    with locked(folder, f"another install or rollback is changing {folder}"):
        history, previous = read_history(folder), linked(folder / CURRENT)
        name, wanted = _next_name(bundle, folder, history), _with_key(wanted, folder, previous)
        present = releases / previous if previous else None
        if (lost := present and no_longer_flagged(bundle, present)) and not wanted.allow_worse:
            raise CheckFailedError(f"{previous} flags {listing(lost)}, and this does not. If meant, add --allow-worse")
        with _staged(bundle, releases / name) as copy:
            warnings, trials = _checked_signature(copy, wanted.policy), list[ReleaseTrial]()
            for given, model in zip(bundle.models, copy.models, strict=True):
                _recall_failures(model, folder, history)
                trials.append(trial := ReleaseTrial(model, wanted, read.get(given.path.name), progress))
                trial.run_gate()
                if trial.gates:
                    show(trial.gates)
            try:
                plans = [trial.accept(present) for trial in trials]
            except CheckFailedError as error:
                if not (filed := [(t, t.filed(folder, f"not installed: {error}")) for t in trials if t.gates]):
                    raise
                write_history(folder, [*history, *(t.entry(r, action="refusal", reason=str(error)) for t, r in filed)])
                pages = " and ".join(record["record_html"] for _, record in filed)
                raise CheckFailedError(f"{error}. Nothing was switched. Release record: {pages}") from error
            records = [trial.filed(folder) for trial in trials]
            if wanted.policy.trust:
                (copy.path / KEYED).touch()
        if previous:
            _link(releases / f"{name}.previous", previous)
        if wanted.policy.trust:
            write_atomically(releases / f"{name}.pub", Path(wanted.policy.trust).read_bytes(), public=True)
        _link(folder / CURRENT, f"{RELEASES}/{name}")
        for trial, plan, record in zip(trials, plans, records, strict=True):
            history.append(trial.entry(record, action="install", previous=previous, reason=trial.despite, **_ran(plan)))
        write_history(folder, history)
    warnings = [*_warnings(plans, wanted), *warnings, *(note for trial in trials for note in trial.notes)]
    records, compared = list(filter(None, records)), [line for trial in trials for line in trial.succession.figures]
    facts = (records[0] if records else {}) | _ran(*plans)
    facts["records"] = [record["record_html"] for record in records]
    facts["verifications"] = [gate for record in records for gate in record["verifications"]]
    return Switch(name, previous, warnings=warnings, compared=compared, **facts)


def rollback(folder: Path, wanted: Acceptance, progress: Progress) -> Switch:
    """To the release that ran when the present one was installed, if that is whole and has not failed since."""
    if not (folder / CURRENT).is_symlink():
        raise HanetError(f"nothing is installed in {folder}: give the folder that `hanet install --into` was given")
    with locked(folder, f"another install or rollback is changing {folder}"):
        history, present = read_history(folder), linked(folder / CURRENT)
        if not (earlier := previous_of(folder, present)):
            raise HanetError(f"{present} is the first release in {folder}, so there is none to go back to")
        bundle, wanted = Bundle(folder / RELEASES / earlier), _with_key(wanted, folder, earlier)
        warnings = _checked_signature(bundle, wanted.policy)
        for model in bundle.models:
            _recall_failures(model, folder, history)
            rebuild_passed_engines(model, wanted, progress)
        plans = [unfailed_plan(model, wanted, progress) for model in bundle.models]
        for each in (engine for plan in plans for engine in plan.engines):
            require_self_test(each)
        if wanted.policy.trust and not (key := folder / RELEASES / f"{earlier}.pub").exists():
            write_atomically(key, Path(wanted.policy.trust).read_bytes(), public=True)
        _link(folder / CURRENT, f"{RELEASES}/{earlier}")
        ran = _ran(*plans)
        entry = HistoryEntry(action="rollback", release=earlier, previous=present, model=bundle.model_name, **ran)
        write_history(folder, [*history, entry])
    return Switch(earlier, present, **ran, warnings=[*_warnings(plans, wanted), *warnings])
