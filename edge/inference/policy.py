"""What a device may insist on before it runs a bundle."""

from dataclasses import dataclass
from pathlib import Path

from ..bundle.folder import Bundle
from ..bundle.signature import check_signature
from ..core.errors import HanetError
from .engines import EngineSpec
from .screens import ScreenSpec


@dataclass(frozen=True)
class Policy:
    trust: str | Path | None = None
    """A public key, by which the bundle must be signed."""
    require_verified: bool = False
    """The engine, and any screen, must have passed the gate on this processor, at this threshold and crop."""

    def signer(self, bundle: Bundle) -> str | None:
        return check_signature(bundle, Path(self.trust)) if self.trust else None

    def check(self, spec: EngineSpec, threshold: float, crop: str | None, screen: ScreenSpec | None = None) -> None:
        if self.trust and threshold != spec.bundle.threshold:
            raise HanetError(
                f"--trust holds a run to the signed threshold, {spec.bundle.threshold:.4g}: leave out --threshold"
            )
        if not self.require_verified:
            return
        passes, cause = spec.passes(threshold), None
        if (standing := spec.standing(threshold)) != "verified":
            cause = f"is {standing}" if standing == "unverified" else f"has {standing}"
        elif not any(verdict.sealed_by_gate for verdict in passes):
            cause = "has a verdict from an earlier release, which does not show that nothing was edited since"
        elif not any(verdict.sealed_by_gate and verdict.crop == crop for verdict in passes):
            cause = "was verified with another --crop"
        elif screen and screen.verdict != "pass":
            cause = "has a screen that is unverified"
        if cause:
            raise HanetError(
                f"--require-verified: on {spec.backend.processor()}, at the threshold {threshold:.4g}, {spec} of "
                f"{spec.bundle.path} {cause}. Run `hanet verify` here"
            )
