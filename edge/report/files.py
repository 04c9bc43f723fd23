"""A report's files. They replace an earlier report of the same study, all together, and nothing else."""

import glob
import os
import re
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from ..core.errors import HanetError
from ..core.files import make_folder, naming, refuse_foreign, sha256_file, staged_file
from ..study.database import Study


def dicom_folder(page: Path) -> Path:
    return page.with_name(f"{page.stem}-dicom")


def _content(file: Path) -> bytes:
    return file.read_bytes() if file.exists() else b""


def earlier_files(page: Path, studies: Collection[Study], csv_head: bytes) -> set[Path]:
    """Those of the report that is at `page` now."""
    table, facts, folder = page.with_suffix(".csv"), page.with_suffix(".json"), dicom_folder(page)
    signs = {page: b"<title>Capsule study", table: csv_head, facts: b'{\n "study": '}
    for file, sign in signs.items():
        refuse_foreign(file, sign, "report")
    files, said = {file for file in signs if file.exists()}, _content(facts)
    owners = {*re.findall(rb'^ "study": "(\w+)"', said, re.M), *re.findall(rb"<p>Study <code>(\w+)<", _content(page))}
    if files and not (owners and owners <= {study.id.encode() for study in studies}):
        whose = "is" if owners else "may be"
        raise HanetError(f"{max(files)} {whose} part of another study's report: give --out another name")
    pdfs = page.parent.glob(f"{glob.escape(page.stem)}.[pP][dD][fF]")
    files |= {pdf for pdf in pdfs if pdf.is_file() and sha256_file(pdf).encode() in said}
    if folder.exists():
        objects = {*folder.glob("key-frame-*.dcm"), *folder.glob("report.dcm")}
        if {path for path in folder.iterdir() if not path.name.startswith(".")} - objects:
            raise HanetError(f"{folder} holds other files than an earlier report's: give --out another name")
        at_home = any(page.parent.samefile(study.path.parent) for study in studies)
        if objects and not (at_home or b'\n "dicom_files": ' in said):
            raise HanetError(f"{folder} may be part of another study's report: move it, or give --out another name")
        files |= objects
    return files


def replace_files(page: Path, earlier: set[Path], contents: Mapping[Path, bytes]) -> None:
    """All are on the disk before any takes its name, so a full disk leaves the earlier report as it was."""
    try:
        with ExitStack() as staging:
            for path, content in contents.items():
                make_folder(path.parent)
                with staging.enter_context(staged_file(path)).open("wb") as file, naming(path):
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
            for path in earlier - set(contents):  # They would show the marks as they were.
                path.unlink()
    finally:
        with suppress(OSError):
            dicom_folder(page).rmdir()  # If it is empty.
