"""The trial of a staged release's model: the gate, the comparison with the present release, and the self-test."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..edge import Bundle, CheckFailedError, Progress
from ..edge.bundle.folder import short_name
from ..edge.inference.engines import EngineSpec
from ..edge.pipeline.plan import Plan
from ..evaluation.examinations.lesions import Examinations
from ..evaluation.verification import Verification
from .acceptance import Acceptance, accepted_plan
from .gate import Read
from .history import HistoryEntry, subject_of
from .precisions import gate_precisions
from .record import write_record
from .self_test import require_self_test
from .succession import Succession, by_record, counterpart, on_data

RECORDS = "records"


@dataclass
class ReleaseTrial:
    bundle: Bundle
    wanted: Acceptance
    read: Read | None
    progress: Progress
    gates: list[Verification] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """For its record."""
    succession: Succession = field(default_factory=Succession)
    despite: str | None = None

    def run_gate(self) -> None:
        if not self.read:
            return
        gate, data = self.read

        def judge(spec: EngineSpec) -> Verification:
            scoring = replace(gate.scoring, backend=spec.backend.name, precision=spec.precision)
            return replace(gate, scoring=scoring).judge(self.bundle, data, self.progress)

        asked = self.wanted.backend, self.wanted.precision
        self.gates, self.notes = gate_precisions(self.bundle, *asked, judge, self.progress)

    def _compare(self, plan: Plan, present: Path) -> None:
        gate, data = self.read or (None, None)
        if gate:
            exams = data if isinstance(data, Examinations) else None
            self.succession = on_data(plan, present, self.gates[-1], exams, gate.scoring, self.progress)
        else:
            self.succession = by_record(self.bundle, present)
        self.notes += self.succession.warnings
        if self.succession.worse:
            self.despite = f"it is worse than {short_name(present)}: {'; '.join(self.succession.worse)}"
            if not self.wanted.allow_worse:
                cure = "If that is meant," if gate else "Add --verify DATA to compare them on the same data, or"
                raise CheckFailedError(f"{self.despite}. {cure} add --allow-worse")
            self.notes.append(f"installed with --allow-worse, since {self.despite}")

    def accept(self, present: Path | None) -> Plan:
        try:
            plan = accepted_plan(self.bundle, self.wanted, self.gates, self.progress)
            if present := present and counterpart(self.bundle, present):
                self._compare(plan, present)
            for each in plan.engines:
                require_self_test(each)
        except CheckFailedError as error:
            named = "" if self.bundle.whole is self.bundle else f"its model {self.bundle.path.name}: "
            raise CheckFailedError(f"{named}{error}") from error
        return plan

    def filed(self, folder: Path, *notes: str) -> dict[str, Any]:
        """Write its record, if a gate ran."""
        record = write_record(self.bundle, self.gates, folder / RECORDS, [*self.notes, *notes]) if self.gates else {}
        return {key: record[key] for key in ("record_html", "record_json", "record_csv", "verifications") if record}

    def entry(self, record: dict[str, Any], **fields: Any) -> HistoryEntry:
        return HistoryEntry(
            release=self.bundle.whole.path.name,
            model=self.bundle.manifest.model_name,
            subject=subject_of(self.bundle.manifest),
            verdicts=tuple(gate.record for gate in self.gates),
            record=f"{RECORDS}/{Path(record['record_html']).name}" if record else None,
            **fields,
        )
