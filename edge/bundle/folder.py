"""The folder that is copied to the device, and the rules for what a redone step invalidates."""

import hashlib
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from ..core.errors import HanetError, explained, listing
from ..core.files import sha256_file, sha256_text, staged_folder, write_atomically
from ..core.locks import locked
from .criteria import Criteria
from .formats import parse_manifest
from .manifest import (
    AlarmRule,
    Calibration,
    Combination,
    EngineRecord,
    Graph,
    Manifest,
    Offset,
    Part,
    Precision,
    Threshold,
    Used,
    VerdictRecord,
)
from .prefilter_records import PrefilterRecord, ScreenRecord
from .profile import Profile, ProfileSource

MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
CURRENT = "current"
"""In a folder that `hanet install` keeps: the link to the release that runs."""
RELEASES = "releases"
RELEASE_NAME = re.compile(r"\d{4}-[0-9a-f]{12}")
KEYED = ".keyed"
"""In a release that was installed with a key, so that the loss of the key does not end the checks."""
ON_THE_DEVICE = {"format_version", "engines", "verdicts", "gated", "gate_profiles", "split"}
"""The part of a manifest that each device adds to. No signature covers it."""
MAX_MANIFEST_BYTES = 64 << 20
"""Room for the hashes of two million frames."""


def check_threshold(threshold: float | None, bundle: "Bundle") -> None:
    if threshold is not None and bundle.models[1:]:
        raise HanetError(f"each model of {bundle.path} has a threshold of its own: leave out --threshold")
    if threshold is not None and not 0 < threshold <= 1:
        raise HanetError(f"--threshold is {threshold}; a score is a probability, so give a number above 0, up to 1")


def write_manifest(folder: Path, manifest: Manifest | Combination) -> None:
    if len(content := manifest.model_dump_json(indent=1).encode()) > MAX_MANIFEST_BYTES:
        raise HanetError(f"{MANIFEST} would pass its limit of {MAX_MANIFEST_BYTES >> 20} MB: use fewer frames")
    write_atomically(folder / MANIFEST, content, public=True)


def _read_manifest(folder: Path) -> Manifest | Combination:
    if not (folder / MANIFEST).is_file():
        cause = f"it has no {MANIFEST}" if folder.exists() else "it does not exist"
        raise HanetError(f"{folder} is not a bundle: {cause}. `hanet export` makes one")
    if (folder / MANIFEST).stat().st_size > MAX_MANIFEST_BYTES:
        raise HanetError(f"{folder} is damaged: {MANIFEST} is past the limit of {MAX_MANIFEST_BYTES >> 20} MB")
    with explained(f"{folder} is damaged, so copy it again. {MANIFEST} is not valid", ValueError, RecursionError):
        return parse_manifest(folder / MANIFEST)


def whole_path(bundle: Path) -> Path:
    """The bundle of several models that this is one of, or else itself."""
    bundle = bundle.resolve()
    with suppress(HanetError, OSError):
        if isinstance(above := _read_manifest(bundle.parent), Combination) and bundle.name in above.models:
            return bundle.parent
    return bundle


def short_name(bundle: Path) -> str:
    return str(bundle.resolve().relative_to(whole_path(bundle).parent))


def joined_hashes(hashes: Sequence[Mapping[str, str | None]]) -> dict[str, str | None]:
    """One model's as they are. Of several, each is a hash of theirs."""
    columns = {name: [each.get(name) or "" for each in hashes] for own in hashes for name in own}
    return {name: (sha256_text(*own) if own[1:] else own[0]) if any(own) else None for name, own in columns.items()}


def _criteria_to_keep(manifest: Manifest) -> Criteria | None:
    """Before passes are dropped, since on a signed bundle only they hold what a gate has asked beyond its own."""
    in_force = manifest.criteria_in_force
    return in_force if manifest.criteria or in_force != Criteria() else None


class Bundle:
    """An exported model, with everything that was fitted, built and verified for it; or several such `models`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path) / CURRENT if (Path(path) / CURRENT).is_symlink() else Path(path)
        if self.path.is_symlink():  # An installation may switch it, and whoever has opened a release must keep that.
            self.path = self.path.resolve()
        self._stored, self._models = _read_manifest(self.path), list[Bundle]()
        for name in self._stored.models if isinstance(self._stored, Combination) else ():
            if (self.path / name).is_symlink():
                raise HanetError(f"{self.path} is damaged: {name} is a link, and must be the model's own folder")
            self._models.append(model := Bundle(self.path / name))
            model.whole = self
        self.require_distinct(self._models)

    @staticmethod
    def require_distinct(models: Sequence["Bundle"]) -> None:
        flagged = [name.casefold() for model in models for name in model.manifest.classes.flagged]
        if twice := sorted({name for name in flagged if flagged.count(name) > 1}):
            raise HanetError(
                f"two of the models flag {listing(twice)}, so their scores and findings could not be told apart: "
                "export one with other --classes"
            )

    @property
    def manifest(self) -> Manifest:
        if isinstance(self._stored, Combination):
            folders = " or ".join(str(model.path) for model in self.models)
            raise HanetError(f"{self.path} holds several models, and this is for one at a time: give {folders}")
        return self._stored

    @manifest.setter
    def manifest(self, manifest: Manifest) -> None:
        self._stored = manifest

    @property
    def models(self) -> list["Bundle"]:
        return self._models or [self]

    @cached_property
    def whole(self) -> "Bundle":
        """What is signed and installed: the bundle of several models that this is one of, or else itself."""
        return self if (path := whole_path(self.path)) == self.path.resolve() else Bundle(path)

    @property
    def model_name(self) -> str:
        if not self._models:
            return self.manifest.model_name
        return " and ".join(f"{each.model_name} for {', '.join(each.manifest.classes.flagged)}" for each in self.models)

    @property
    def model_hashes(self) -> dict[str, str | None]:
        return joined_hashes([model.manifest.model_hashes for model in self.models])

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(warning for model in self.models for warning in model.manifest.warnings))

    @property
    def installed(self) -> str | None:
        """The release's name, if it lies in a folder that `hanet install` keeps."""
        path = self.whole.path.resolve()
        return path.name if path.parent.name == RELEASES and RELEASE_NAME.fullmatch(path.name) else None

    @property
    def installed_key(self) -> Path | None:
        """The public key that it was installed with."""
        if not self.installed:
            return None
        if (key := self.whole.path.resolve().with_name(f"{self.installed}.pub")).exists():
            return key
        if (self.whole.path / KEYED).exists():
            raise HanetError(f"{key} is missing, and {self.installed} was installed with it: put that public key back")
        return None

    def require_changeable(self) -> None:
        if self.installed:
            raise HanetError(
                f"{self.installed} is an installed release, and is read-only: change the bundle that it came from, "
                "or a copy, and install that"
            )

    @property
    def threshold(self) -> float:
        return self.manifest.own_threshold

    def is_tuned_to(self, threshold: float) -> bool:
        return self.manifest.threshold is not None and self.manifest.threshold.value == threshold

    def alarm_rule(self, threshold: float, fps: float) -> AlarmRule | None:
        """It holds at the threshold and the frame rate that it was tuned with."""
        rule = self.manifest.threshold.alarm if self.manifest.threshold else None
        return rule if rule and (threshold, fps) == (self.threshold, rule.fps) else None

    def prefilter(self, threshold: float, crop: str | None) -> PrefilterRecord | None:
        """It holds at the threshold and the crop that it was fitted with."""
        fitted = self.manifest.prefilter
        return fitted if fitted and (fitted.threshold, fitted.crop) == (threshold, crop) else None

    def screen_bundle(self, screen: ScreenRecord) -> "Bundle":
        small = Bundle(self.path / screen.folder)
        found = small.graph(screen.precision).sha256, small.manifest.model_sha256
        if found != (screen.graph_sha256, screen.model_sha256):
            raise HanetError(f"{self.path} is damaged: {screen.folder} is not the screen that the manifest records")
        return small

    def require_trained(self) -> None:
        if self.manifest.untrained:
            raise HanetError(f"{self.path} is untrained, and for timing alone: its scores cannot be tuned or judged")

    def graph(self, precision: Precision) -> Graph:
        if precision not in self.manifest.graphs:
            advice = "run `hanet calibrate` first" if precision == "int8" else "it was exported without one"
            raise HanetError(f"{self.path} has no {precision.upper()} graph: {advice}")
        return self.manifest.graphs[precision]

    def graph_path(self, precision: Precision) -> Path:
        return self.checked(f"{precision}.onnx", self.graph(precision).sha256, "Copy it again")

    def weights_path(self) -> Path:
        return self.checked(WEIGHTS, self.manifest.weights_sha256, "Copy it again")

    def checked(self, name: str, sha256: str, advice: str) -> Path:
        """The path of one of the bundle's files, once it is known to be the file that the manifest describes."""
        path = self.path / name
        if not path.is_file():
            raise HanetError(f"{self.path} is damaged: {name} is missing. {advice}")
        if sha256_file(path) != sha256:
            raise HanetError(f"{self.path} is damaged: {name} is not the file that the manifest records. {advice}")
        return path

    def copy_into(self, folder: Path) -> None:
        """A copy that can be changed, even of an installed release."""
        hidden = shutil.ignore_patterns(".*")
        shutil.copytree(self.path, folder, dirs_exist_ok=True, copy_function=shutil.copyfile, ignore=hidden)

    def read_engine(self, path: Path) -> bytes:
        """For a backend that loads its engine again later, when the file may no longer be the one that was checked."""
        content = path.read_bytes()
        recorded = [engine.sha256 for engine in self.manifest.engines if self.path / engine.file == path]
        if hashlib.sha256(content).hexdigest() not in recorded:
            raise HanetError(f"{self.path} is damaged: {path.name} is not the file that the manifest records")
        return content

    def store_int8(self, graph: bytes, calibration: Calibration) -> None:
        """Replace the INT8 graph. Its engines and passes go; its failures stay, in case the same graph returns."""
        with self._locked() as old:
            floats = {name: entry for name, entry in old.graphs.items() if name != "int8"}
            kept = {entry.sha256 for entry in floats.values()}
            # The manifest forgets the old graph first, so that it never describes a file that is not there.
            self._write(
                graphs=floats,
                calibration=None,
                criteria=_criteria_to_keep(old),
                engines=tuple(engine for engine in old.engines if engine.graph_sha256 in kept),
                verdicts=tuple(v for v in old.verdicts if v.graph_sha256 in kept or v.verdict == "fail"),
                prefilter=old.prefilter if old.prefilter and old.prefilter.graph_sha256 in kept else None,
            )
            try:
                write_atomically(self.path / "int8.onnx", graph, public=True)
            except OSError:
                self._write(**dict(old))
                raise
            int8 = Graph(sha256=hashlib.sha256(graph).hexdigest())
            self._write(graphs={**floats, "int8": int8}, calibration=calibration)
            for engine in old.engines:
                if engine.graph_sha256 not in kept:
                    (self.path / engine.file).unlink(missing_ok=True)

    def store_engine(self, engine: EngineRecord) -> None:
        with self._locked(on_the_device=True) as old:
            self._write(engines=(*(other for other in old.engines if other.key != engine.key), engine))

    def store_threshold(self, threshold: Threshold) -> None:
        """Passes, the prefilter and the screen were earned with the old tuning, and go with it."""
        with self._locked() as old:
            if threshold != old.threshold:
                failures = tuple(verdict for verdict in old.verdicts if verdict.verdict == "fail")
                self._write(
                    threshold=threshold, prefilter=None, screen=None, verdicts=failures, criteria=_criteria_to_keep(old)
                )
                self._remove_unused_screens()

    def store_verdict(self, verdict: VerdictRecord, frames: Used, profile: Profile | None = None) -> None:
        """`profile` is of those frames, and is kept for as long as a pass on them stands."""
        with self._locked(on_the_device=True) as old:
            verdicts = (*(earlier for earlier in old.verdicts if not verdict.overturns(earlier)), old.sealed(verdict))
            passed = {each.frames_sha256 for each in verdicts if each.verdict == "pass"}
            profiles = old.gate_profiles | ({verdict.frames_sha256: profile} if profile else {})
            profiles = {name: each for name, each in profiles.items() if name in passed}
            self._write(verdicts=verdicts, gated=old.gated | frames, gate_profiles=profiles)

    def store_gated(self, frames: Used) -> None:
        """Of a gate whose verdict is not on one of its engines."""
        with self._locked(on_the_device=True) as old:
            self._write(gated=old.gated | frames)

    def store_criteria(self, criteria: Criteria, loosened: Sequence[str] = ()) -> None:
        """If they are looser, every engine must be judged again."""
        with self._locked() as old:
            self._write(
                criteria=criteria, loosened=(*old.loosened, *loosened), verdicts=() if loosened else old.verdicts
            )

    def store_prefilter(self, prefilter: PrefilterRecord | None) -> None:
        with self._locked():
            self._write(prefilter=prefilter)

    def store_screen(self, small: "Bundle", precision: Precision, with_weights: bool, **fitted: Any) -> None:
        """Copy in as much of a small bundle as it takes to run it in one precision."""
        graph, name = small.graph(precision), small.manifest.title
        folder = f"screen-{sha256_text(graph.sha256, small.manifest.model_sha256, str(with_weights))[:16]}"
        with self._locked():
            if not (self.path / folder).exists():
                with staged_folder(self.path / folder, public=True) as staged:
                    for file in (small.graph_path(precision), *([small.weights_path()] if with_weights else [])):
                        shutil.copyfile(file, staged / file.name)
                    bare = {
                        "graphs": {precision: graph},
                        "engines": (),
                        "verdicts": (),
                        "gate_profiles": {},
                        "screen": None,
                    }
                    write_manifest(staged, small.manifest.model_copy(update=bare))
            record = ScreenRecord(
                folder=folder,
                name=name,
                precision=precision,
                graph_sha256=graph.sha256,
                model_sha256=small.manifest.model_sha256,
                **fitted,
            )
            self._write(screen=record)
            self._remove_unused_screens()

    def _remove_unused_screens(self) -> None:
        for folder in self.path.glob("screen-" + "[0-9a-f]" * 16):
            if not self.manifest.screen or folder.name != self.manifest.screen.folder:
                shutil.rmtree(folder)

    def store_profile(self, part: ProfileSource, profile: Profile | None) -> None:
        with self._locked() as old:
            others = {name: entry for name, entry in old.profiles.items() if name != part}
            self._write(profiles=others | {part: profile} if profile else others)

    def store_heat_map_offset(self, part: ProfileSource, offset: Offset) -> None:
        """No score depends on it, so every verdict stands."""
        with self._locked() as old:
            self._write(heat_map_offsets=old.heat_map_offsets | {part: offset})

    def store_split(self, split: dict[Part, tuple[str, ...]]) -> None:
        with self._locked():
            self._write(split=split)

    @contextmanager
    def _locked(self, on_the_device: bool = False) -> Iterator[Manifest]:
        """The manifest as it is now, held against other processes that change this bundle."""
        if not on_the_device:
            self.require_changeable()
        with locked(self.path):
            self._stored = _read_manifest(self.path)
            yield self.manifest

    def _write(self, **changes: Any) -> None:
        manifest = self.manifest.model_copy(update=changes)
        write_manifest(self.path, manifest)
        self.manifest = manifest
