"""DICOM objects: single frames, multi-frame and video. A run keeps no field of a patient's."""

import functools
import struct
import tempfile
import threading
import warnings
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..core.errors import HanetError, first_line, require
from ..core.files import sha256_text, storable
from ..imaging.frames import Image, check_pixels, eight_bits, square_pixels
from .base import MAX_FRAMES, Capture, Part, SourceLostError, file_checksum, in_sequence, name_below
from .video import Video

_TAGS = [
    *("PatientID", "StudyInstanceUID", "SeriesNumber", "InstanceNumber"),
    *("FrameTime", "FrameTimeVector", "NumberOfFrames"),
    *("Rows", "Columns", "BitsStored", "PhotometricInterpretation", "PixelAspectRatio"),
    *(
        f"{form}{colour}PaletteColorLookupTable{part}"
        for colour in ("Red", "Green", "Blue")
        for form, part in (("", "Descriptor"), ("", "Data"), ("Segmented", "Data"))
    ),
]
IDENTIFIERS = (
    *("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate", "PatientSex", "ReferringPhysicianName"),
    *("StudyInstanceUID", "StudyID", "AccessionNumber", "StudyDate", "StudyTime"),
)
SEVERAL_STUDIES = "several"
_ITEM = b"\xfe\xff\x00\xe0"
_MAX_DEFLATED_BYTES = 1 << 30
"""A deflated object can only be read whole."""


def is_dicom(path: Path) -> bool:
    """By its content, since such files often have no suffix."""
    with suppress(OSError):
        if path.is_file() and path.name.upper() != "DICOMDIR":
            with path.open("rb") as file:
                return file.read(132)[128:] == b"DICM"
    return False


def identifiers(path: Path) -> dict[str, str]:
    """The patient's and the study's fields that a file has."""
    import pydicom

    warnings.filterwarnings("ignore", module="pydicom")  # They quote fields.
    try:
        tags = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=list(IDENTIFIERS))
        return {name: str(value) for name in IDENTIFIERS if (value := tags.get(name))}
    except Exception:  # They are not needed to score its frames.
        return {}


def identity_hash(fields: Mapping[str, str]) -> str:
    return sha256_text(fields.get("StudyInstanceUID", ""), fields.get("PatientID", ""))[:20]


def origin_of(path: Path) -> tuple[str, str] | None:
    """Where those fields can be read again, and a hash that shows whether they are still the same patient's."""
    found = identifiers(path)
    return (storable(str(path.absolute())), identity_hash(found)) if "PatientID" in found else None


def _copy_fragments(source: IO[bytes], target: IO[bytes]) -> None:
    """In pieces: pydicom reads a fragment whole, and one may hold gigabytes. The first item is a table of offsets."""
    is_table = True
    while len(head := source.read(8)) == 8 and head[:4] == _ITEM:
        (left,) = struct.unpack("<I", head[4:])
        while left and (piece := source.read(min(left, 1 << 20))):
            left -= len(piece)
            target.write(b"" if is_table else piece)
        is_table = False


def _cause(error: Exception) -> str:
    """pydicom lists the plug-ins that are missing, or that failed, on the lines after a colon."""
    if isinstance(error, StopIteration):
        return "it ends early"
    head, *listed = [line.strip() for line in str(error).strip().splitlines()] or [first_line(error)]
    return f"{head} {'; '.join(listed)}" if head.endswith(":") else head


class _Object:
    def __init__(self, path: Path, name: str) -> None:
        import pydicom

        self.path, self.name = path, name
        try:
            syntax = pydicom.filereader.read_file_meta_info(path).TransferSyntaxUID
            self._deflated = syntax == pydicom.uid.DeflatedExplicitVRLittleEndian
            self._compressed = syntax not in pydicom.uid.UncompressedTransferSyntaxes
            if self._deflated and path.stat().st_size > _MAX_DEFLATED_BYTES:
                raise HanetError(f"{name} is past the limit of 1 GB for a deflated object: save it uncompressed")
            with path.open("rb") as file:
                tags: Any = pydicom.dcmread(file, stop_before_pixels=True, specific_tags=list(_TAGS))
                self._pixels_at = file.tell()
            self._is_video = syntax in pydicom.uid.MPEGTransferSyntaxes
            is_picture = tags.get("Rows") or "Image" in tags.file_meta.MediaStorageSOPClassUID.name
            self.count = max(1, int(tags.get("NumberOfFrames") or 1)) if is_picture else 0
            self.study, self.patient = str(tags.get("StudyInstanceUID", "")), str(tags.get("PatientID") or "")
            self.place = int(tags.get("SeriesNumber") or 0), int(tags.get("InstanceNumber") or 0)
            steps = np.atleast_1d(np.array(tags.get("FrameTimeVector") or [], float))
            self.period = float(tags.get("FrameTime") or 0) / 1000
            self._times = (steps.cumsum() / 1000).tolist() if len(steps) == self.count else None
            down, across = tags.get("PixelAspectRatio") or (1, 1)
            self._aspect, size = float(across / down), (int(tags.get("Columns") or 0), int(tags.get("Rows") or 0))
        except HanetError:
            raise
        except Exception as error:  # pydicom's messages may quote a field, so only their kind is passed on.
            raise HanetError(f"{self.name} is a damaged DICOM file ({type(error).__name__})") from None
        check_pixels(self.name, *size)
        if self.count > MAX_FRAMES:
            raise HanetError(f"{self.name} is past the limit of {MAX_FRAMES:,} frames")
        self.timed = bool(self._is_video or self._times or self.period)
        self._kind, self._bits = tags.get("PhotometricInterpretation"), int(tags.get("BitsStored") or 8)
        self._palette = tags if self._kind == "PALETTE COLOR" else None

    @functools.cached_property
    def _palette_bits(self) -> int:
        """By its values, since 8-bit entries may be stored in 16 bits, in either byte."""
        from pydicom.pixels import apply_color_lut

        return 16 if apply_color_lut(np.arange(1 << min(self._bits, 16)), self._palette)[:, :3].max() > 255 else 8

    def _rgb(self, pixels: Any) -> Image:
        from pydicom.pixels import apply_color_lut

        if self._palette is not None:
            pixels = apply_color_lut(pixels, self._palette)[..., :3]
        image = eight_bits(pixels, self._bits if self._palette is None else self._palette_bits)
        image = 255 - image if self._kind == "MONOCHROME1" else image
        return square_pixels(np.dstack([image] * 3) if image.ndim == 2 else image, self._aspect)

    def _frames(self) -> Generator[Capture, None, None]:
        from pydicom import dcmread
        from pydicom.pixels import iter_pixels, pixel_array

        source: Any = dcmread(self.path) if self._deflated else self.path
        # `iter_pixels` is quicker at finding compressed frames, but misreads uncompressed ones in YBR_FULL_422.
        in_order: Iterator[Any] | None = iter_pixels(source) if self._compressed else None
        name, checksum = (self.name, file_checksum(self.path)) if self.count == 1 else (None, None)
        for index in range(self.count):
            timestamp = self._times[index] if self._times else index * self.period
            try:
                image = self._rgb(next(in_order) if in_order else pixel_array(source, index=index))
            except Exception as error:  # The frames after a damaged one may be whole, and are then fetched one by one.
                in_order = None
                yield Capture(
                    None, name, f"{self.name} cannot be decoded: {_cause(error)}", timestamp, checksum=checksum
                )
            else:
                yield Capture(image, name, timestamp=timestamp, checksum=checksum)

    def _video(self, period: float, stop: threading.Event) -> Generator[Capture, None, None]:
        # The copy is not masked, so it has no name under which it could outlive this process.
        with self.path.open("rb") as file, tempfile.TemporaryFile() as stream:
            file.seek(self._pixels_at + 12)
            _copy_fragments(file, stream)
            stream.flush()
            try:
                video = Video(f"/proc/self/fd/{stream.fileno()}", self.name)
            except HanetError as error:
                stated = (self.count, self.count * self.period or None) if self.count > 1 else ()
                raise SourceLostError(str(error), *stated) from None
            video.count = self.count if self.count > 1 else video.count
            yield from video.captures(period, stop)

    @property
    def is_one_frame(self) -> bool:
        return self.count == 1 and not self._is_video

    def captures(self, period: float, stop: threading.Event) -> Generator[Capture, None, None]:
        return self._video(period, stop) if self._is_video else self._frames()


class Dicom(Part):
    """One object, or a folder's, in the order of their series and instance numbers."""

    def __init__(self, label: str, paths: Sequence[Path], root: Path, others: int = 0) -> None:
        require("dicom")
        warnings.filterwarnings("ignore", module="pydicom")  # They quote fields.
        objects = (_Object(path, name_below(root, path)) for path in paths)
        self._objects = sorted((each for each in objects if each.count), key=lambda each: each.place)
        self.label, self.ignored = storable(label), others + len(paths) - len(self._objects)
        if not self._objects:
            raise HanetError(f"{self.label} is DICOM, but holds no pictures")
        if (studies := len({each.study for each in self._objects} - {""})) > 1:
            raise HanetError(
                f"{self.label} holds {studies} DICOM studies, perhaps of several patients: give one's files"
            )
        if (patients := len({each.patient for each in self._objects} - {""})) > 1:
            raise HanetError(f"{self.label} holds the DICOM files of {patients} patients: give one's files")
        self.count, self.origin = sum(each.count for each in self._objects), origin_of(self._objects[0].path)
        self.has_timestamps = all(each.timed for each in self._objects)
        self.rate = 1 / period if (period := self._objects[0].period) else None

    def files(self) -> dict[str, Path] | None:
        if all(each.is_one_frame for each in self._objects):
            return {each.name: each.path for each in self._objects}
        return None

    def pass_over(self, names: Collection[str]) -> None:
        self._objects = [each for each in self._objects if each.name not in names]
        self.count = len(self._objects)

    def captures(self, period: float, stop: threading.Event) -> Generator[Capture, None, None]:
        return in_sequence([each.captures(period, stop) for each in self._objects], 1 / (self.rate or 2))
