"""`combine`: one bundle of several models. Each is an ordinary bundle, in a folder of its own."""

import re
from collections.abc import Sequence
from pathlib import Path

from ..core.errors import HanetError
from ..core.files import staged_folder
from .folder import Bundle, write_manifest
from .manifest import MOST_MODELS, Combination
from .signature import SIGNATURE, SIGNED, check_files, check_manifest, is_signed


def combine(bundles: Sequence[Bundle], out: str | Path) -> Bundle:
    """Each keeps its preprocessing, thresholds, engines, criteria and verdicts. The whole needs a new signature."""
    models, folders = [model for bundle in bundles for model in bundle.models], list[str]()
    if not 2 <= len(models) <= MOST_MODELS:
        raise HanetError(f"give 2 to {MOST_MODELS} models to combine; these are {len(models)}")
    for bundle in bundles:
        if Path(out).resolve().is_relative_to(bundle.whole.path.resolve()):
            raise HanetError(f"{out} is inside {bundle.whole.path}: name a folder beside it")
        check_files(bundle)
        if is_signed(bundle):
            check_manifest(bundle)
    Bundle.require_distinct(models)
    with staged_folder(Path(out), public=True) as staged:
        for number, model in enumerate(models, 1):
            name = "-".join(re.findall(r"[a-z0-9]+", " ".join(model.manifest.classes.flagged).lower()))[:40]
            folders.append(f"model-{number}" if name in ("", "current", *folders) else name)
            model.copy_into(staged / folders[-1])
        for stale in (*staged.rglob(SIGNATURE), *staged.rglob(SIGNED)):
            stale.unlink()
        write_manifest(staged, Combination(models=tuple(folders)))
    return Bundle(out)
