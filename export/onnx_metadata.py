"""What an ONNX file records of its input and its classes: in its own metadata, or in the JSON files beside it."""

from __future__ import annotations

import ast
import re
from contextlib import suppress
from pathlib import Path

from ..edge.core.errors import HanetError
from .configs import CONFIG, described_by
from .foreign import Described
from .preprocessing import NAMED, Known

_CLASS_KEYS = ("classes", "class_names", "names", "labels", "label_names", "id2label")
_RANGES = {"nominalrange_0_255": "0-255", "normalized_0_1": "0-1", "normalized_1_1": "symmetric"}


def _class_names(metadata: dict[str, str]) -> list[str] | None:
    """From a list, a mapping from the index, or names separated by commas."""
    if (text := next((metadata[key] for key in _CLASS_KEYS if key in metadata), None)) is None:
        return None
    with suppress(ValueError, SyntaxError, TypeError):
        names = ast.literal_eval(text)
        return [
            str(name) for name in ([names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names)
        ]
    return [name.strip() for name in text.split(",")]


def _image_metadata(metadata: dict[str, str]) -> Known:
    """The three keys that the ONNX standard has for pictures."""

    def unfollowed(key: str, option: str) -> HanetError:
        return HanetError(
            f"the model records {key} as {metadata[key.lower()]}, which a bundle cannot reproduce: "
            f"if that is wrong, state what is right with {option}"
        )

    known: Known = {}
    if pixels := metadata.get("image.bitmappixelformat", "").lower():
        known["channels"] = (
            pixels[:3] if pixels in ("rgb8", "bgr8") else unfollowed("Image.BitmapPixelFormat", "--channels")
        )
    if levels := metadata.get("image.nominalpixelrange", "").lower():
        refused: Known = {"normalisation": unfollowed("Image.NominalPixelRange", "--preprocessing")}
        known |= NAMED[_RANGES[levels]] if levels in _RANGES else refused
    if metadata.get("image.colorspacegamma", "srgb").lower() != "srgb":
        known["normalisation"] = unfollowed("Image.ColorSpaceGamma", "--preprocessing")
    return known


def _ultralytics(metadata: dict[str, str]) -> Known:
    if "ultralytics" not in metadata.get("author", "").lower():
        return {}
    if (task := metadata.get("task", "classify")) not in ("classify", "detect"):
        raise HanetError(f"this Ultralytics model's task is {task}, and only classify and detect can be read")
    sides = [int(side) for side in re.findall(r"\d{1,5}", metadata.get("imgsz", ""))]
    known: Known = {**NAMED["0-1"], "channels": "rgb"}
    return {**known, "size": max(sides)} if sides else known


def describe_onnx(path: Path, metadata: dict[str, str]) -> Described:
    """`metadata` has its keys in lower case. A hub's repository keeps its ONNX files one folder down, in `onnx`."""
    folder = path.absolute().parent
    beside = described_by(folder.parent if folder.name == "onnx" and not (folder / CONFIG).exists() else folder)
    known = beside.preprocessing | _ultralytics(metadata) | _image_metadata(metadata)
    detects = metadata.get("task") == "detect"
    return Described(known, _class_names(metadata) or beside.classes, beside.multi_label, detects)
