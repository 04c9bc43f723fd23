"""What a device may insist on before it runs a bundle."""

from dataclasses import dataclass
from pathlib import Path

from ..bundle.folder import Bundle
from ..bundle.signature import check_manifest, check_signature, is_signed


@dataclass(frozen=True)
class Policy:
    trust: str | Path | None = None
    """A public key, by which the bundle must be signed. A release that was installed with one needs none."""
    require_verified: bool = False
    """The plan must have met the bundle's criteria on this processor."""

    def signer(self, bundle: Bundle) -> str | None:
        key = Path(self.trust) if self.trust else bundle.installed_key
        if not key and bundle.installed and is_signed(bundle):
            check_manifest(bundle)
        return check_signature(bundle, key) if key else None
