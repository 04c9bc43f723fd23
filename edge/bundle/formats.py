"""A manifest as any release stored it. Only this module knows earlier formats, and it migrates them in memory.

Each step goes by what is there, and not by the version: `signed.json` states none, and a manifest that was written
again still holds the verdicts of earlier releases.
"""

import json
from pathlib import Path
from typing import Any

from ..core.errors import HanetError
from .manifest import FORMAT_VERSION, Combination, Manifest, VerdictRecord

_RENAMED = {
    ("calibration", "margin_error"): "log_odds_error",
    ("prefilter", "cuts"): "limits",
    ("prefilter", "limits", "doubt"): "guard_band",
}
"""In format 4. Every other change since format 1 has added a field with a default."""


def _rename(content: Any, place: tuple[str, ...], name: str) -> None:
    old, *further = place
    if not isinstance(content, dict) or old not in content:
        return
    if further:
        _rename(content[old], place[1:], name)
    elif name not in content:
        content[name] = content.pop(old)


def _with_seal(verdict: VerdictRecord, manifest: Manifest) -> VerdictRecord:
    """Formats 1 and 2 stored neither a seal nor a specificity. A verdict that lacks its seal alone has been edited."""
    if verdict.seal or verdict.specificity is not None:
        return verdict
    return manifest.sealed(verdict.model_copy(update={"sealed_by_gate": False}))


def parse_manifest(path: Path) -> Manifest | Combination:
    """`manifest.json` or `signed.json`, in today's format. A damaged one raises a ValueError."""
    content = json.loads(path.read_bytes())
    stored = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(stored, int) and stored > FORMAT_VERSION:
        raise HanetError(
            f"{path.parent} comes from a newer release (bundle format {stored}; this one reads up to "
            f"{FORMAT_VERSION}): upgrade hanet-edge"
        )
    if stored and "models" in content:
        return Combination.model_validate(content)
    if stored in range(1, FORMAT_VERSION):
        content["format_version"] = FORMAT_VERSION
    for place, name in _RENAMED.items():
        _rename(content, place, name)
    manifest = Manifest.model_validate(content)
    return manifest.model_copy(update={"verdicts": tuple(_with_seal(each, manifest) for each in manifest.verdicts)})
