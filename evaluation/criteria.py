"""From a bundle's criteria and a command's options, those that a gate applies."""

from dataclasses import dataclass

from ..edge.bundle.criteria import CRITERIA, Criteria
from ..edge.bundle.folder import Bundle
from ..edge.bundle.signature import is_signed
from ..edge.core.clock import utc_now
from ..edge.core.errors import HanetError, listing


@dataclass(frozen=True)
class Limits:
    """The criteria that are asked for. One that is None stays as the bundle has it, or at its default."""

    auc: float | None = None
    ulcers: float | None = None
    specificity: float | None = None
    """Those three are the most that may be lost against the reference, each as a share."""
    min_sensitivity: float | None = None
    min_specificity: float | None = None
    min_lesions_found: float | None = None
    max_false_findings_per_hour: float | None = None
    loosen: bool = False

    def __post_init__(self) -> None:
        for name, value in self.given.items():
            criterion = CRITERIA[name]
            if name == "max_false_findings_per_hour":
                if not 0 <= value < 1e6:
                    raise HanetError(f"{criterion.option} is {value}; expected a number such as 10")
            elif not (0 <= value < 1 or (value == 1 and criterion.is_floor)):
                usual = "to 1, such as 0.9" if criterion.is_floor else "to under 1, such as 0.03 for 3%"
                raise HanetError(f"{criterion.option} is {value}; expected a share from 0 {usual}")

    @property
    def given(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if name in CRITERIA and value is not None}


def criteria_for(bundle: Bundle, limits: Limits | None, another_network: bool = False) -> Criteria:
    """The first gate may ask for any. After it, or once a bundle is signed, looser ones must be meant."""
    limits, present = limits or Limits(), bundle.manifest.criteria_in_force
    given = {"auc_against" if another_network and name == "auc" else name: v for name, v in limits.given.items()}
    asked = present.model_copy(update=given)
    if asked != present:
        bundle.require_changeable()
    is_set = bundle.manifest.criteria or is_signed(bundle)
    if is_set and (looser := asked.loosenings(present)) and not limits.loosen:
        raise HanetError(
            f"that would loosen the criteria of {bundle.path}: {listing(looser)}. If it is meant, add "
            "--loosen-criteria, which the record will show, and sign the bundle again"
        )
    return asked


def store_criteria(bundle: Bundle, criteria: Criteria) -> None:
    """No gate changes what was signed, but to loosen it. There, stricter ones travel with the verdict."""
    looser = criteria.loosenings(bundle.manifest.criteria_in_force)
    if looser or not (is_signed(bundle) or bundle.installed):
        when = f"on {utc_now()[:10]}" if bundle.manifest.criteria or is_signed(bundle) else "at the first gate"
        bundle.store_criteria(criteria, [f"{each}, {when}" for each in looser])
