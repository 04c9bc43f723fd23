"""The pictures of a report's findings. Each has its key frame, and the foremost also a heat map and neighbours."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.progress import Progress
from ..imaging.frames import Image, resize
from ..study.database import Study
from ..study.key_frames import THUMBNAIL
from .pictures import decode_jpeg, heat_overlay, shrunk


def _outlined(frame: Image, heat: bytes) -> Image:
    """A PDF takes a JPEG as it is, but needs longer for a transparent picture than for all the rest of a finding."""
    from PIL import Image as Pillow

    if not heat:
        return frame
    line = Pillow.open(io.BytesIO(heat)).convert("RGBA")
    (picture := Pillow.fromarray(resize(frame, line.width))).paste(line, mask=line)
    return np.asarray(picture)


def illustrated(
    studies: Sequence[Study], findings: list[dict[str, Any]], on_screen: int, in_print: int, progress: Progress
) -> list[dict[str, Any]]:
    """The findings by score. The confirmed have the first claim to be shown in full, and the dismissed the last."""
    by_score = sorted(findings, key=lambda finding: -finding["peak_score"])
    bare: dict[str, Any] = {"small": None, "key": None, "outlined": None, "around": {}, "heat": b""}
    shown: list[dict[str, Any]] = [finding | bare | {"rank": rank} for rank, finding in enumerate(by_score)]
    for rank, finding in enumerate(sorted(shown, key=lambda f: (f["part"], f["first_index"]))):
        finding["time_rank"] = rank
    claims = sorted(shown, key=lambda finding: ("confirmed", None, "dismissed").index(finding["mark"]))
    for claim, finding in enumerate(progress.track(claims, "Drawing the findings", len(claims))):
        study, confirmed = studies[finding["part"] - 1], finding["mark"] == "confirmed"
        if not (stored := study.picture(finding["peak_index"])):
            continue
        frame, cam = decode_jpeg(stored[0]), stored[1]
        finding["small"] = shrunk(frame, 240, 80) if confirmed else shrunk(frame, 80, 60)
        if claim < on_screen:
            around = study.neighbours(finding["peak_index"]).items()
            finding["around"] = {step: shrunk(decode_jpeg(jpeg), THUMBNAIL, 75) for step, jpeg in around}
            finding["key"] = shrunk(frame, 480 if confirmed else 360, 80)
            own = study.heat_maps(finding["peak_index"]).get(finding["label"], cam)
            finding["heat"] = b"" if own is None else heat_overlay([own], frame)
            if claim < in_print:
                finding["outlined"] = shrunk(_outlined(frame, finding["heat"]), 480, 85)
    return shown
