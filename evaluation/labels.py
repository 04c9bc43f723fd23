"""Labelled sets: the one reader behind every command that takes DATA."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import attrgetter
from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypeAlias

import numpy as np

from ..edge.bundle.model import Classes
from ..edge.core.errors import HanetError, explained, listing
from ..edge.core.files import sha256_file, sha256_text
from ..edge.imaging.frames import Crop, Image, cropped
from ..edge.imaging.image_files import read_image
from .label_columns import split_labels
from .label_rows import LabelOptions, LabelRow, folder_rows, table_rows
from .locator import Locator
from .metrics import Flags
from .places import FOLDERS, SUFFIXES, Place, Places, matched, read_places
from .tables import key

Kind: TypeAlias = Literal["lesion", "normal", "other"]
"""A lesion is whatever a model flags. Until there is a model, that is an ulcer, or what --ulcer names."""
_KIND_WORDS: dict[Kind, str] = {"lesion": "ulcer", "normal": "normal", "other": "other"}
"""What options and JSON call each kind."""

# CrohnIPI's grades are among these: aphthoid ulcers, ulcers of 3 to 10 mm and of over 10 mm, and N.
_ULCER = ("ulcer", "ulcers", "ulceration", "aphthoid ulcer", "aphthoid ulceration", "AU", "U3-10", "U>10")
_NORMAL = ("normal", "normal clean mucosa", "normal mucosa", "healthy", "N", "none", "no lesion", "negative")
MARKED_FRAMES = "study-*-frame-*.jpg"
_JUDGED: tuple[Kind, ...] = ("lesion", "normal")
_NUMBERED = re.compile(r"(.+?)(?:[-_ .]+(?:frame|image|img|f)?[-_ ]?|frame)\d+(?:\.[a-z]\w*)?", re.IGNORECASE)
_NO_VIDEO = (
    *("frame", "frames", "f", "image", "images", "img", "im", "pic", "picture", "photo", "capture", "screenshot"),
    *("sample", "file", "out", "output", "train", "val", "test", *"0123456789", *map(key, (*_ULCER, *_NORMAL))),
)
"""Prefixes that tell nothing of where a frame is from."""


def _is_normal(name: str) -> bool:
    return key(name) in map(key, _NORMAL)


def case_hash(case: str | None) -> str | None:
    return sha256_text("case", case.casefold())[:20] if case else None


@dataclass(frozen=True)
class Sample:
    where: str
    file: str
    path: Path | None
    """None if the image is missing."""
    label: str
    kind: Kind
    case: str | None
    area: float | None
    places: tuple[Place, ...] = ()

    @property
    def name(self) -> str:
        return PurePosixPath(self.file).name

    def __str__(self) -> str:
        return self.file if self.where == self.file else f"{self.where} ({self.file})"

    @property
    def case_hash(self) -> str | None:
        return case_hash(self.case)

    @property
    def video(self) -> str | None:
        """`abc` for `abc_20.jpg`. Frames that are cut from a video are usually named so."""
        found = _NUMBERED.fullmatch(self.name)
        return found[1] if found and key(found[1]) not in (*_NO_VIDEO, key(self.label)) else None

    def classes(self, names: Sequence[str]) -> list[str]:
        """Those of a model's classes that it shows: by name or, failing that, as one kind of ulcer or of normal."""
        labels = set(map(key, self.label.split(" + ")))
        if named := [name for name in names if key(name) in labels or {*map(key, split_labels(name))} <= labels]:
            return named
        if self.kind == "normal":
            return [name for name in names if _is_normal(name)][:1]
        is_ulcer = self.kind == "lesion" or not labels.isdisjoint(map(key, _ULCER))
        return [name for name in names if is_ulcer and key(name) == "ulcer"]

    def lesion(self, classes: Classes, height: int, width: int) -> Flags | None:
        """On its picture. Places that have another of its labels than the flagged ones are left out."""
        own = set(map(key, self.label.split(" + ")))
        others = {label for label in own if not {*replace(self, label=label, kind="other").classes(classes.flagged)}}
        others = others if others != own else set()
        drawn = [
            place.draw(height, width) for place in self.places if place.draw and key(place.label or "") not in others
        ]
        return mask if drawn and (mask := np.logical_or.reduce(drawn)).any() else None

    def read(self) -> Image:
        if self.path is None:
            raise HanetError(f"the image of {self} is missing")
        with explained(self.where, HanetError):
            return read_image(self.path)


def _counts(samples: Iterable[Sample]) -> dict[str, int]:
    counted = Counter(sample.kind for sample in samples)
    return {word: counted[kind] for kind, word in _KIND_WORDS.items()}


@dataclass(frozen=True)
class LabelledSet:
    name: str
    samples: Sequence[Sample]
    """One for each image, of every label."""
    columns: dict[str, str] = field(default_factory=dict)
    duplicates: Sequence[str] = ()
    """Rows that repeat an image, which counts once."""
    conflicts: Sequence[str] = ()
    """Images that are labelled both normal and something else."""
    ignored_files: int = 0
    notes: Sequence[str] = ()
    """Which columns were chosen by what they hold, or could not be read."""
    chosen: Collection[Kind] = ()
    """The kinds whose labels the user has named."""

    def for_classes(self, classes: Classes) -> "LabelledSet":
        """With a model's flagged classes as the positives. If it has no normal class, its other classes are that."""
        has_normal = any(map(_is_normal, classes.names))

        def kind(sample: Sample) -> Kind:
            if sample.kind in self.chosen:
                return sample.kind
            shown = sample.classes(classes.names)
            if not set(shown).isdisjoint(classes.flagged):
                return "other" if "lesion" in self.chosen else "lesion"
            stands_for_normal = shown and not has_normal and "normal" not in self.chosen
            return "normal" if sample.kind == "normal" or stands_for_normal else "other"

        return replace(self, samples=[replace(sample, kind=kind(sample)) for sample in self.samples])

    def for_training(self, classes: Classes) -> "LabelledSet":
        """Every frame of a class counts: as a positive if that is flagged, and otherwise as normal."""

        def kind(sample: Sample) -> Kind:
            shown = set(sample.classes(classes.names))
            if not shown or (sample.kind == "other" and "lesion" in self.chosen and shown == {"ulcer"}):
                return "other"
            return "normal" if shown.isdisjoint(classes.flagged) else "lesion"

        return replace(self, samples=[replace(sample, kind=kind(sample)) for sample in self.samples], chosen=_JUDGED)

    def some_pictures(self, crop: Crop | None = None) -> Iterator[Image]:
        """About 64, spread over the set."""
        self.require_images(chosen := self.samples[:: max(1, len(self.samples) // 64)])
        for sample in chosen:
            yield cropped(sample.read(), crop)

    def counts(self) -> dict[str, int]:
        return _counts(self.samples)

    def require_images(self, samples: Sequence[Sample]) -> None:
        if missing := [sample for sample in samples if sample.path is None]:
            raise HanetError(
                f"{self.name}: {len(missing)} of {len(samples)} images are missing: {listing(missing, 3)}. "
                "If they are elsewhere, name their folder with --root"
            )

    def problems(self) -> list[str]:
        """What stands between these labels and a measurement, apart from missing images."""
        found = [f"conflicting labels: {listing(self.conflicts, 3)}"] if self.conflicts else []
        notes = ". " + " ".join(self.notes) if self.notes else ""
        if unlabelled := [sample for sample in self.samples if not sample.label]:
            where = "no label" if "label" in self.columns or not self.columns else "no label column (--label-column)"
            found.append(f"{where} for {listing(unlabelled, 3)}{notes}")
        elif absent := [kind for kind in ("ulcer", "normal") if not self.counts()[kind]]:
            labels = listing([f"{n} {label!r}" for label, n in Counter(s.label for s in self.samples).most_common()], 8)
            span = f"{self.samples[0].where} to {self.samples[-1].where}" if self.samples else "it"
            options = " and ".join(f"--{kind}" for kind in absent)
            found.append(
                f"no {' or '.join(absent)} frames: {span} hold {labels}. Say which labels count with {options}{notes}"
            )
        judged = [sample for sample in self.samples if sample.kind != "other"]
        if (caseless := [sample for sample in judged if not sample.case]) and len(caseless) < len(judged):
            found.append(f"no case for {listing(caseless, 3)}, though other rows have one")
        return found

    def judged(self) -> list[Sample]:
        """The lesion and normal frames, once the set is known to be fit for measuring. Other diseases are left out."""
        if problems := self.problems():
            raise HanetError(f"{self.name} has {problems[0]}")
        samples = [sample for sample in self.samples if sample.kind != "other"]
        self.require_images(samples)
        return samples

    def describe(self) -> dict[str, Any]:
        labels = Counter((sample.label, _KIND_WORDS[sample.kind]) for sample in self.samples)
        by_case = sorted((sample for sample in self.samples if sample.case), key=attrgetter("case"))
        return {
            "counts": self.counts(),
            "columns": self.columns,
            "labels": [{"label": label, "counts_as": kind, "frames": n} for (label, kind), n in labels.most_common()],
            "cases": {case: _counts(own) for case, own in groupby(by_case, attrgetter("case"))},
            "with_area": sum(bool(sample.area or sample.places) and sample.kind == "lesion" for sample in self.samples),
            "missing": [str(sample) for sample in self.samples if sample.path is None],
            "duplicates": list(self.duplicates),
            "conflicts": list(self.conflicts),
            "ignored_files": self.ignored_files,
            "notes": list(self.notes),
            "problems": self.problems(),
        }


def label_kinds(options: LabelOptions) -> dict[str, Kind]:
    ulcer, normal = set(map(key, options.ulcer)), set(map(key, options.normal))
    if both := ulcer & normal:
        raise HanetError(f"--ulcer and --normal both name {listing(sorted(both))}")
    kinds: dict[str, Kind] = {}
    kinds |= dict.fromkeys(() if ulcer else map(key, _ULCER), "lesion")
    kinds |= dict.fromkeys(normal or map(key, _NORMAL), "normal")
    kinds |= dict.fromkeys(ulcer, "lesion")
    return kinds


def chosen_kinds(options: LabelOptions) -> list[Kind]:
    return [kind for kind in _JUDGED if getattr(options, _KIND_WORDS[kind])]


def _cases_from_names(rows: list[LabelRow], pattern: str) -> list[LabelRow]:
    with explained(f"--case-pattern {pattern!r} is not a regular expression", re.error):
        compiled = re.compile(pattern)
    found = [compiled.search(PurePosixPath(row.file).name) or compiled.search(row.file) for row in rows]
    if unmatched := [f"{row.where} ({row.file})" for row, match in zip(rows, found, strict=True) if not match]:
        raise HanetError(f"--case-pattern {pattern!r} finds no case in {listing(unmatched, 3)}")
    return [replace(row, case=match[min(1, compiled.groups)]) for row, match in zip(rows, found, strict=True) if match]


def _places(path: Path, options: LabelOptions) -> tuple[Path | None, Places]:
    root, given = path if path.is_dir() else options.root or path.parent, options.places
    if not given and path.suffix.lower() in SUFFIXES:
        given = path
    given = given or next((root / name for name in FOLDERS if (root / name).is_dir()), None)
    return (None, {}) if not given or str(given).lower() == "none" else (Path(given), read_places(Path(given)))


def _labelled_by_places(files: Sequence[str], places: Places, notes: list[str]) -> list[LabelRow]:
    found = matched(places, files)
    labels = {file: tuple({place.label or "": 0 for place in found.get(file, ())}) for file in files}
    if bare := sum(not own for own in labels.values()):
        notes.append(f"{bare} pictures have no annotation, and so count as normal.")
    return [LabelRow(file, file.replace("\\", "/"), own or ("normal",)) for file, own in labels.items()]


def read_labels(path: str | Path, options: LabelOptions | None = None) -> LabelledSet:
    """Read class folders, a CSV, TSV or xlsx label file, or a YOLO, COCO or CVAT set. The images may be absent."""
    path, options = Path(path), options or LabelOptions()
    kinds, (source, places) = label_kinds(options), _places(path, options)
    columns: dict[str, str] = {}
    notes: list[str] = []
    ignored = 0
    if path.is_dir():
        rows, ignored = folder_rows(path, kinds)
        rows = [row for row in rows if not (source and (path / row.file).absolute().is_relative_to(source.absolute()))]
        if {row.labels for row in rows} == {("images",)} and any(p.label for own in places.values() for p in own):
            rows = _labelled_by_places([row.file for row in rows], places, notes)
    elif path.suffix.lower() in SUFFIXES:
        own = places if source == path else read_places(path)
        rows = _labelled_by_places(list(own), own, notes)
    else:
        rows, columns, notes = table_rows(path, options, kinds)
    locator = Locator(path if path.is_dir() else options.root or path.parent)
    if options.case_pattern:
        rows = _cases_from_names(rows, options.case_pattern)
    present = {key(label) for row in rows for label in row.labels}
    if absent := [label for label in (*options.ulcer, *options.normal) if key(label) not in present]:
        labels = sorted({label for row in rows for label in row.labels})
        raise HanetError(f"{path.name} has no label {listing(list(map(repr, absent)))}; it has {listing(labels, 20)}")

    all_cases = {row.case.casefold() for row in rows if row.case}

    def is_foreign(row: LabelRow, folder: str) -> bool:
        own = {kinds[key(label)] for label in row.labels if key(label) in kinds}
        other_class = bool(own) and key(folder) in kinds and kinds[key(folder)] not in own
        return other_class or (folder in all_cases and folder != (row.case or folder).casefold())

    by_image: defaultdict[Path | str, list[LabelRow]] = defaultdict(list)
    for row in rows:
        found = locator.find(row, is_foreign)
        by_image[found.resolve() if found else row.file].append(row)
    samples, duplicates, conflicts = [], [], []
    # Spellings that differ only in letter case are one label, or one case.
    spelling: dict[tuple[str, str], str] = {}
    for image, (first, *others) in by_image.items():
        group = [first, *others]
        labels = sorted({spelling.setdefault(("label", key(label)), label) for row in group for label in row.labels})
        found_kinds = {kinds.get(key(label), "other") for label in labels}
        cases = sorted({spelling.setdefault(("case", row.case.casefold()), row.case) for row in group if row.case})
        # A frame may show a lesion beside another disease, but nothing beside "normal".
        conflicting = ("normal" in found_kinds and len(found_kinds) > 1) or len(cases) > 1
        seen = f"{first.file} in {listing([row.where for row in group])}"
        if conflicting:
            conflicts.append(f"{seen} is {' and '.join(cases if len(cases) > 1 else labels)}")
        elif others:
            duplicates.append(seen)
        kind: Kind = next((k for k in _JUDGED if k in found_kinds and not conflicting), "other")
        area = max((row.area for row in group if row.area is not None), default=None)
        where = image if isinstance(image, Path) else None
        samples.append(Sample(first.where, first.file, where, " + ".join(labels), kind, next(iter(cases), None), area))
    chosen, shown = chosen_kinds(options), matched(places, [each.file for each in samples if each.kind != "normal"])
    samples = [replace(each, places=tuple(shown[each.file])) if each.file in shown else each for each in samples]
    if source and (shown or options.places):
        notes.append(f"{source.name} says where the lesions of {len(shown)} frames are.")
    return _merge_copies(LabelledSet(path.name, samples, columns, duplicates, conflicts, ignored, notes, chosen))


def read_together(paths: Sequence[Path], options: LabelOptions) -> LabelledSet:
    """Several sets as one. What `hanet marks` wrote has a layout of its own, so the options are not for that."""
    if len(paths) == 1:
        return read_labels(paths[0], options)
    sets = [read_labels(p, None if p.is_file() and any(p.parent.glob(MARKED_FRAMES)) else options) for p in paths]
    samples, notes = [], [note for each in sets for note in each.notes]
    any_cases = any(sample.case for each in sets for sample in each.samples)
    for path, each in zip(paths, sets, strict=True):
        if caseless := any_cases and not any(sample.case for sample in each.samples):
            notes.append(f"{path} names no cases: a video in its file names counts as one, and so do all its others.")
        for sample in each.samples:
            case = (sample.video or str(path.resolve())) if caseless else sample.case
            samples.append(replace(sample, where=f"{path}, {sample.where}", case=case))
    joined = LabelledSet(
        " with ".join(path.name for path in paths),
        samples,
        duplicates=[text for each in sets for text in each.duplicates],
        conflicts=[text for each in sets for text in each.conflicts],
        notes=notes,
        chosen={kind for each in sets for kind in each.chosen},
    )
    return _merge_copies(joined)


def _merge_copies(data: LabelledSet) -> LabelledSet:
    """Files with the same content count once. Only those that share a size are read."""
    sizes = {sample.path: sample.path.stat().st_size for sample in data.samples if sample.path}
    shared = Counter(sizes.values())
    kept: dict[object, Sample] = {}
    duplicates, conflicts = list(data.duplicates), list(data.conflicts)
    for sample in data.samples:
        content = sha256_file(sample.path) if sample.path and shared[sizes[sample.path]] > 1 else id(sample)
        first = kept.setdefault(content, sample)
        if first is sample:
            continue
        if first.kind != sample.kind and "normal" in (first.kind, sample.kind):
            conflicts.append(f"{first} and {sample} are the same picture, labelled {first.label} and {sample.label}")
        else:
            duplicates.append(f"{first} and {sample} are the same picture")
            kept[content] = sample if sample.kind == "lesion" != first.kind else first
    return replace(data, samples=list(kept.values()), duplicates=duplicates, conflicts=conflicts)
