"""Heat maps as overlays, and stored pictures at other sizes."""

import numpy as np

from ..core.lazy import cv2
from ..imaging.frames import Floats, Image, encode_jpeg, resize

_SIDE = 160
_CYAN = (255, 235, 0)  # BGR. No colour of the bowel is near it.
_OUTLINE_AT = 0.5


def decode_jpeg(jpeg: bytes) -> Image:
    return np.asarray(cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB), np.uint8)


def shrunk(frame: Image, side: int, quality: int) -> bytes:
    return encode_jpeg(resize(frame, min(side, len(frame))), quality)


def heat_overlay(cam: Floats, frame: Image, strength: float = 1.0) -> bytes:
    """A transparent PNG: a tint that grows with the evidence for ulcer, outlined at half of its peak.

    Every frame has a peak, so one that is not flagged is drawn with less `strength`, and no outline. It is empty for
    a model that has no heat map.
    """
    if cam.size == 1:
        return b""
    evidence = cv2.GaussianBlur(np.nan_to_num(cam).astype(np.float32), (0, 0), max(len(cam) / 40, 0.5))
    evidence = cv2.resize(evidence, (_SIDE, _SIDE), interpolation=cv2.INTER_CUBIC).clip(min=0)
    evidence *= cv2.cvtColor(resize(frame, _SIDE), cv2.COLOR_RGB2GRAY) > 6  # Nothing is drawn on the mask.
    evidence = cv2.normalize(evidence, evidence, 1, norm_type=cv2.NORM_INF)
    alpha = (np.round(8 * min(strength, 1) * evidence) * 12).astype(np.uint8)
    if strength >= 1:
        outlines, _ = cv2.findContours(
            (evidence > _OUTLINE_AT).astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE
        )
        cv2.drawContours(alpha, outlines, -1, (255,))
    overlay = np.dstack([np.full((_SIDE, _SIDE, 3), _CYAN, np.uint8), alpha])
    return cv2.imencode(".png", overlay, [cv2.IMWRITE_PNG_COMPRESSION, 6])[1].tobytes()
