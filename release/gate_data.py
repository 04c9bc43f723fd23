"""How the frames that `deploy` set aside for the gate reach a later gate: as a copy, or within the whole table."""

import shutil
from collections import Counter
from pathlib import Path

from ..edge import HanetError, Progress
from ..edge.bundle.manifest import Manifest
from ..edge.core.errors import counted
from ..edge.core.files import refuse_occupied, staged_folder, storable
from ..edge.rendering.spreadsheets import csv_bytes
from ..evaluation.label_rows import LabelOptions
from ..evaluation.labels import LabelledSet, read_labels
from ..evaluation.record_folder import record_folder
from ..evaluation.scoring import Frames
from ..evaluation.splits import recorded_cases, split_by_case

TABLE = "gate.csv"


def check_destination(folder: Path, bundle: Path, records: Path) -> None:
    refuse_occupied(record_folder(bundle, folder, "--gate-data"))
    if inside := [path for path in (bundle, records) if path.resolve().is_relative_to(folder.resolve())]:
        raise HanetError(f"{inside[0]} is inside {folder}: give --gate-data a folder of its own")


def write_gate_data(frames: Frames, folder: Path) -> None:
    """Its labels are the model's own classes, so that it is read with no option."""
    classes, rows, named = frames.classes, [], Counter[str]()
    with staged_folder(folder) as staged:
        for sample, area in zip(frames.samples, frames.areas.tolist(), strict=True):
            assert sample.path is not None
            name = storable(sample.name if Path(sample.name).suffix else sample.path.name)
            named[name.casefold()] += 1
            file = f"frames-{named[name.casefold()]}/{name}"
            (staged / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(sample.path, staged / file)
            shown = [each for each in sample.classes(classes.names) if each in classes.flagged] or classes.flagged[:1]
            label = "; ".join(shown) if sample.kind == "lesion" else "normal"
            rows.append({"file": file, "label": label, "case": sample.case, "area": area or None})
        optional = [column for column in ("case", "area") if any(row[column] for row in rows)]
        (staged / TABLE).write_bytes(csv_bytes(["file", "label", *optional], rows))


def read_gate_data(path: Path, options: LabelOptions, manifest: Manifest, progress: Progress) -> LabelledSet:
    """Any labelled set. Of the one that `deploy` split for this bundle, the gate's part alone."""
    data = read_labels(path / TABLE if (path / TABLE).is_file() else path, options)
    split = {case for cases in manifest.split.values() for case in cases}
    gate, cases = set(manifest.split.get("verify", ())), {sample.case_hash for sample in data.samples}
    if not (gate and gate < split <= cases):
        return data
    part = split_by_case(data.for_classes(manifest.classes), ["verify"], recorded_cases(manifest))["verify"]
    new = {sample.case_hash for sample in part.samples} - gate
    progress.note(
        f"{data.name} is the set that `deploy` split, so the gate takes its recorded part: "
        f"{len(gate)} of {counted(len(cases), 'case')}" + (f", and {len(new)} that have been added." if new else ".")
    )
    return part
