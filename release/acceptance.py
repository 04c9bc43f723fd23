"""What a release must pass on a device, before it may be the one that runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..edge import Bundle, CheckFailedError, HanetError, Policy, Progress, Reading
from ..edge.bundle.folder import write_manifest
from ..edge.core.progress import SILENT
from ..edge.inference.engines import EngineSpec, candidates
from ..edge.pipeline.plan import Plan, resolve_plan
from ..evaluation.verification import Verification
from .gate import Gate


@dataclass(frozen=True)
class Acceptance:
    policy: Policy = field(default_factory=Policy)
    backend: str = "auto"
    precision: str = "auto"
    reading: Reading = field(default_factory=Reading)
    gates: Sequence[Gate] = ()
    unverified: bool = False
    """It needs no pass. It must still have no failure."""
    allow_worse: bool = False

    def __post_init__(self) -> None:
        if self.unverified and self.policy.require_verified:
            raise HanetError("give --unverified or --require-verified, and not both")


def _key(spec: EngineSpec) -> tuple[str, str, str]:
    return spec.graph_sha256, spec.backend.name, spec.backend.processor()


def rebuild_passed_engines(bundle: Bundle, wanted: Acceptance, progress: Progress) -> None:
    """Whether a verdict that came with the bundle holds is known only once its engine has been built again."""
    passed = {verdict.key for verdict in bundle.manifest.verdicts if verdict.verdict == "pass"}
    for each in candidates(bundle, wanted.backend, wanted.precision):
        if _key(each) in passed:
            each.built(progress)


def unfailed_plan(bundle: Bundle, wanted: Acceptance, progress: Progress) -> Plan:
    specs = candidates(bundle, wanted.backend, wanted.precision)
    floats = (spec for spec in specs if spec.precision in ("fp32", wanted.precision) or spec.passes(bundle.threshold))
    if all(spec.under_suspicion(bundle.threshold) for spec in floats):
        failed = [v for v in bundle.manifest.verdicts if v.verdict == "fail"]
        unmet = "; ".join(bundle.manifest.criteria_in_force.unmet(failed[-1].reached)) if failed else ""
        raise CheckFailedError(
            f"{bundle.manifest.model_name} has failed verification{f' ({unmet})' if unmet else ''}, "
            "and no option overrides that: `hanet info` on the bundle says how to mend it"
        )
    target: dict[str, Any] = {"backend": wanted.backend, "precision": wanted.precision}
    return resolve_plan(bundle, **target, reading=wanted.reading, policy=wanted.policy, progress=progress)


def _make_default(plan: Plan) -> None:
    """A pass that came with the bundle must not lead `auto` to another engine than the one that was accepted."""
    bundle, own = plan.bundle, _key(plan.engine)
    kept = tuple(v for v in bundle.manifest.verdicts if v.verdict != "pass" or v.key == own or v.processor != own[2])
    pruned = bundle.manifest.model_copy(update={"verdicts": kept})
    if pruned.criteria_in_force == bundle.manifest.criteria_in_force:
        write_manifest(bundle.path, pruned)
        bundle.manifest = pruned


def accepted_plan(bundle: Bundle, wanted: Acceptance, gates: Sequence[Verification], progress: Progress) -> Plan:
    """What a run with no options will take, if that may be installed."""
    asked = wanted = replace(wanted, policy=Policy(wanted.policy.trust))
    if gates:
        last = gates[-1]
        if last.record.verdict != "pass" and (last.record.verdict == "fail" or not wanted.unverified):
            cure = "" if last.record.verdict == "fail" else ". Give --verify more data, or add --unverified"
            raise CheckFailedError(f"{last.spec} did not pass the gate: {'; '.join(last.comparison.reasons)}{cure}")
        asked = replace(wanted, backend=last.spec.backend.name, precision=last.spec.precision)
    else:
        rebuild_passed_engines(bundle, wanted, progress)
    named, plainly = unfailed_plan(bundle, asked, SILENT), replace(wanted, backend="auto", precision="auto")
    if named.standing == "verified" and str(unfailed_plan(bundle, plainly, SILENT).engine) != str(named.engine):
        _make_default(named)
    plan = unfailed_plan(bundle, plainly, progress)
    if named.standing == "verified" and str(plan.engine) != str(named.engine):
        raise CheckFailedError(f"a run with no options would take {plan.engine}, not {named.engine}: add --verify DATA")
    if not (wanted.unverified or any(verdict.sealed_by_gate for verdict in plan.passes)):
        rebuilt = ". An engine that is built again needs a pass of its own" if bundle.manifest.verdicts else ""
        raise CheckFailedError(
            f"{plan.engine} is unverified on {plan.engine.backend.processor()}: add --verify DATA to pass the gate "
            f"here, or --unverified to install without{rebuilt}"
        )
    return plan
