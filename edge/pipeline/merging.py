"""From what each model makes of a frame to the frame's one status."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..bundle.readout import logit
from .batching import Outcome

_WORST_FIRST = "failed", "dropped", "unreadable", "scored", "skipped"


class ModelResult(NamedTuple):
    outcome: Outcome
    flagged: bool | None
    unfamiliar: str | None
    threshold: float
    name: str = ""
    """Of one model among several."""

    @property
    def score(self) -> float | None:
        return self.outcome.score

    def named(self, text: str | None) -> str | None:
        return f"{self.name}: {text}" if self.name and text else text


def leading(results: Sequence[ModelResult]) -> ModelResult:
    """A model that flags the frame, and of those the one that is furthest past its threshold."""
    if len(results) == 1:
        return results[0]
    return max(results, key=lambda r: (bool(r.flagged), r.score is not None, logit(r.score or 0) - logit(r.threshold)))


def merged(results: Sequence[ModelResult]) -> dict[str, Any]:
    """The fields of a frame's event. Where one model has failed, another's flag stands, and its quiet shows nothing."""
    lead, status = leading(results), min((each.outcome.status for each in results), key=_WORST_FIRST.index)
    causes = (r.named(r.outcome.reason) for r in results if r.outcome.status == status and r.outcome.reason)
    scored = status == "scored"
    return {
        "status": status,
        "score": lead.score if scored else None,
        "scores": {name: score for each in results for name, score in (each.outcome.scores or {}).items()} or None,
        "flagged": lead.flagged if scored or lead.flagged else None,
        "label": lead.outcome.label if scored or lead.flagged else None,
        "unfamiliar": next((each.named(each.unfamiliar) for each in results if each.unfamiliar), None),
        "reason": lead.outcome.reason if status in ("dropped", "unreadable") else "; ".join(map(str, causes)) or None,
    }
