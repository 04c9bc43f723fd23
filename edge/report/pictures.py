"""Heat maps as outlines, stored pictures at other sizes, and which of them are alike."""

import io
from collections.abc import Iterable, Mapping

import numpy as np

from ..core.lazy import cv2
from ..imaging.frames import Floats, HeatMap, Image, encode_jpeg, resize

_SIDE = 480
_CYAN = (0, 235, 255)  # No colour of the bowel is near it.
_OUTLINE_AT = 0.5
_ALIKE = 0.93


def decode_jpeg(jpeg: bytes) -> Image:
    return np.asarray(cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB), np.uint8)


def shrunk(frame: Image, side: int, quality: int) -> bytes:
    return encode_jpeg(resize(frame, min(side, len(frame))), quality)


def _outlined(cam: HeatMap, frame: Image) -> Image:
    """A model's own region, or else the places that have over half of the peak's evidence for a lesion."""
    if cam.dtype == bool:
        evidence = cv2.resize(cam.astype(np.float32), (_SIDE, _SIDE))
    else:
        evidence = cv2.GaussianBlur(np.nan_to_num(cam).astype(np.float32), (0, 0), max(len(cam) / 40, 0.5))
        evidence = cv2.resize(evidence, (_SIDE, _SIDE), interpolation=cv2.INTER_CUBIC)
    evidence *= cv2.resize(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), (_SIDE, _SIDE)) > 6  # None is on the mask.
    return np.asarray(evidence > _OUTLINE_AT * max(evidence.max(), 1e-9), np.uint8)


def heat_overlay(cams: Iterable[HeatMap], frame: Image, flagged: bool = True) -> bytes:
    """A transparent PNG with a line around what each heat map shows.

    It covers nothing that lies inside. Every frame has a peak, so one that is not flagged gets no line. It is empty for
    a model that has no heat map.
    """
    from PIL import Image as Pillow

    if not (cams := [cam for cam in cams if cam.size > 1]):
        return b""
    alpha = np.zeros((_SIDE, _SIDE) if flagged else (1, 1), np.uint8)
    for cam in cams if flagged else ():
        outlines, _ = cv2.findContours(_outlined(cam, frame), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_TC89_KCOS)
        cv2.drawContours(alpha, outlines, -1, (255,), 1, cv2.LINE_AA)
    picture, png = Pillow.fromarray(alpha >> 4), io.BytesIO()
    picture.putpalette(_CYAN * 16)
    picture.save(png, "png", transparency=bytes(range(0, 256, 17)), bits=4, compress_level=3)
    return png.getvalue()


def likeness(jpeg: bytes) -> Floats:
    """A frame's coarse pattern of colour, whatever its exposure. The product of two is their correlation."""
    import simplejpeg

    frame = simplejpeg.decode_jpeg(jpeg, min_height=40, min_width=40)
    margin = len(frame) // 5
    pattern = resize(frame[margin:-margin, margin:-margin], 8).astype(np.float32)
    pattern -= pattern.mean((0, 1))
    return np.asarray(pattern.ravel() / max(float(np.linalg.norm(pattern)), 1e-6))


def near_duplicates(patterns: Mapping[int, Floats | None]) -> list[list[int]]:
    """Each joins the first group whose first member it is like."""
    groups: list[tuple[Floats | None, list[int]]] = []
    for number, own in patterns.items():
        alike = (members for first, members in groups if own is not None and first is not None and own @ first > _ALIKE)
        if (members := next(alike, None)) is None:
            groups.append((own, members := []))
        members.append(number)
    return [members for _, members in groups]
