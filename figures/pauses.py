"""Real frames put in sequence with simulated pauses, for want of real video with ulcer labels."""

from pathlib import Path
from typing import Any

import numpy as np

from hanet.edge.core.files import staged_folder
from hanet.edge.core.lazy import cv2
from hanet.edge.imaging.frames import encode_jpeg
from hanet.evaluation.labels import read_labels

_ULCER_SHARE = 0.12
_PAUSE_SHARE = 0.3
_PAUSE_FRAMES = (8, 30)
_DRIFT_PIXELS, _FLICKER, _NOISE_VALUES = 0.15, 0.004, 2.0


def pauses(data: Path, out: Path, frames: int = 400, seed: int = 0) -> dict[str, Any]:
    """Write an image folder: labelled frames in random order, on some of which the capsule pauses.

    A pause repeats its frame with a sub-pixel drift, a flicker of the light, and sensor noise.
    """
    random, samples = np.random.default_rng(seed), read_labels(data).judged()
    ulcers, normals = ([sample for sample in samples if sample.kind == kind] for kind in ("lesion", "normal"))
    written = views = 0
    with staged_folder(out) as folder:
        while written < frames:
            pool = ulcers if random.random() < _ULCER_SHARE else normals
            image, offset = pool[random.integers(len(pool))].read(), np.zeros(2)
            length = int(random.integers(*_PAUSE_FRAMES)) if random.random() < _PAUSE_SHARE else 1
            for _ in range(min(length, frames - written)):
                offset += random.normal(0, _DRIFT_PIXELS, 2)
                shift = np.column_stack([np.eye(2), offset])
                moved = cv2.warpAffine(image, shift, image.shape[1::-1], flags=cv2.INTER_CUBIC)
                noisy = moved * random.normal(1, _FLICKER) + random.normal(0, _NOISE_VALUES, (*image.shape[:2], 1))
                (folder / f"{written:05}.jpg").write_bytes(encode_jpeg(noisy.round().clip(0, 255).astype(np.uint8)))
                written += 1
            views += 1
    return {"frames": written, "views": views}
