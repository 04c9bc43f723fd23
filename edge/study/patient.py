"""Whose a study is. One that a ward began by itself after a break is nobody's, until a person says."""

from collections.abc import Iterator

from ..core.errors import HanetError
from .database import Patient, Study

UNCONFIRMED = "its patient is not confirmed"


def _earlier(study: Study) -> Study | None:
    """The study that it follows on from, if that is still beside it."""
    name = study.patient().after
    return Study(folder) if name and ((folder := study.path.parent.with_name(name)) / "study.db").is_file() else None


def _joined_later(study: Study) -> Iterator[Study]:
    for name in study.patient().followed_by:
        if ((folder := study.path.parent.with_name(name)) / "study.db").is_file():
            later = Study(folder)
            if (patient := later.patient()).same and patient.after == study.path.parent.name:
                yield later
                yield from _joined_later(later)


def joined(study: Study) -> list[Study]:
    """All the studies that a person has said are one examination with this one, from the first."""
    while study.patient().same and (earlier := _earlier(study)):
        study = earlier
    return [study, *_joined_later(study)]


def confirm(study: Study, *, same: bool, title: str | None = None) -> None:
    """Say that the patient is that of the study before, or name another. An answer can be corrected."""
    patient, earlier = study.patient(), _earlier(study)
    if next(_joined_later(study), None):
        raise HanetError("a later study is joined to this one: say first whose that is")
    if same:
        if patient.after is None:
            raise HanetError("no study came before this one, so there is nothing to confirm: name the patient")
        if earlier is None:
            raise HanetError("the study before this one is not here, so they cannot be joined: name the patient")
        if not (before := earlier.patient()).confirmed:
            raise HanetError("the patient of the study before is not confirmed either: say first whose that is")
        followers = tuple(dict.fromkeys((*before.followed_by, study.path.parent.name)))
        earlier.store_patient(before.model_copy(update={"followed_by": followers}))
        title = before.title
    elif not (title := (title or "").strip()):
        raise HanetError("give the patient's name or number")
    study.store_patient(Patient(title=title, bed=patient.bed, after=patient.after, same=same))
