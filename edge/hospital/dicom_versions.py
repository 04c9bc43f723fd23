"""The structured reports that a study has given, so that a corrected one can name those that it replaces."""

import os
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from ..core.errors import HanetError
from ..study.database import Study


class ReportVersion(BaseModel, frozen=True):
    identity: str
    """A hash of the patient and the DICOM study, since a study keeps no patient's field."""
    series_uid: str
    instance_uid: str
    content: str = ""
    """A hash of all but its time and its predecessors."""
    written: str = ""
    """As a DICOM date and time."""


_VERSIONS = TypeAdapter(list[ReportVersion])


class ReportVersions:
    def __init__(self, study: Study) -> None:
        self._path = study.path.with_name("dicom-reports.json")
        self.writable = os.access(self._path.parent, os.W_OK)
        try:
            self.all = _VERSIONS.validate_json(self._path.read_bytes()) if self._path.exists() else []
        except ValidationError:
            raise HanetError(f"{self._path} is damaged: without it, a report names none that it replaces") from None

    def files(self) -> dict[Path, bytes]:
        return {self._path: _VERSIONS.dump_json(self.all, indent=1)} if self.writable else {}
