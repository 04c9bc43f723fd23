"""What timm and transformers record in the JSON files that they save beside a model."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ..edge.core.errors import HanetError, explained, listing
from ..edge.imaging.frames import Floats, Image
from .foreign import Described
from .preprocessing import Known

CONFIG, PROCESSOR = "config.json", "preprocessor_config.json"
_FOLLOWED = ("do_resize", "do_rescale", "do_normalize", "do_center_crop", "do_convert_rgb", "do_flip_channel_order")
_LEVELS = 2.5
"""How far, in grey levels, two ways of resizing a smooth picture may differ."""


def read_config(path: Path) -> dict[str, Any]:
    with explained(f"{path} is not valid JSON", ValueError, TypeError):
        return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _size(side: int, kept: float) -> int | HanetError:
    if kept > 0.99:
        return side
    return HanetError(
        f"the model's files ask for a centre crop to {kept:.0%} of the side, which would hide the rim of every frame: "
        f"add --size {side} to give it whole frames"
    )


def _unfollowed(what: str) -> HanetError:
    return HanetError(
        f"the model's files ask for {what}, which a bundle cannot reproduce: if it was trained without that, "
        "state how with --preprocessing, or with --mean and --std"
    )


def _normalisation(mean: Any, std: Any) -> tuple[tuple[float, ...], ...]:
    return tuple(
        tuple(float(f"{round(value, 7):.5g}") + 0 for value in np.broadcast_to(each, 3)) for each in (mean, std)
    )


def probed(processor: Callable[[Image], Floats]) -> tuple[Known, tuple[int, int]]:
    """The settings that reproduce a library's own processor, from what it makes of known pictures; and its shape."""
    colours = np.array([(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255), (51, 102, 204)], np.uint8)
    outputs = [processor(np.tile(colour, (256, 256, 1))) for colour in colours]
    _, height, width = outputs[0].shape
    black, *primaries, mixed = (output[:, height // 2, width // 2].astype(np.float64) for output in outputs)
    gains = np.array(primaries) - black
    step = -1 if abs(gains[0, 2]) > abs(gains[0, 0]) else 1
    gain, side = np.diag(gains[::step]), max(height, width)
    if not (gain > 0).all() or np.abs((mixed - black) / gain * 255 - colours[-1, ::step]).max() > 1:
        refused = _unfollowed("a change of colours that is no normalisation")
        return {"normalisation": refused, "size": side}, (height, width)
    across, down = np.meshgrid(*[np.arange(256, dtype=np.uint8)] * 2)
    ramps = ((processor(np.dstack([across, down, down])).T - black) / gain).T[::step] * 255
    ours = np.meshgrid(*((np.arange(length) + 0.5) * 256 / length - 0.5 for length in (width, height)))
    is_whole = np.abs(ramps[:2] - ours).max() <= _LEVELS
    kept = 1.0 if is_whole else min(float(np.ptp(ramps[0]) / np.ptp(ours[0])), 0.99)
    channels = "rgb" if step == 1 else "bgr"
    known: Known = {"normalisation": _normalisation(-black / gain, 1 / gain), "channels": channels}
    return known | {"size": _size(side, kept)}, (height, width)


def _side(size: Any) -> int | None:
    sides = size.values() if isinstance(size, dict) else size if isinstance(size, list) else [size]
    return max(filter(None, sides), default=None)


def _by_keys(config: dict[str, Any], view: dict[str, Any]) -> Known:
    """An ONNX file is read without the library that it came from, so any step that is not known here is refused."""
    if timm := config.get("pretrained_cfg"):
        view = {"image_mean": timm["mean"], "image_std": timm["std"], "size": timm["input_size"]} | timm
    if not view:
        return {}
    scale = 255 * view.get("rescale_factor", 1 / 255) if view.get("do_rescale", True) else 255
    mean, std = (view["image_mean"], view["image_std"]) if view.get("do_normalize", "image_mean" in view) else (0, 1)
    steps = [key for key in view if view[key] and key.startswith(("do_", "include_top", "rescale_offset"))]
    unknown = [key for key in steps if key not in _FOLLOWED]
    known: Known = {"channels": "bgr" if view.get("do_flip_channel_order") else "rgb"}
    normalisation = _normalisation(np.divide(mean, scale), np.divide(std, scale))
    known["normalisation"] = _unfollowed(listing(unknown)) if unknown else normalisation
    if resized := _side(view.get("size")):
        side = (view.get("do_center_crop", True) and _side(view.get("crop_size"))) or resized
        is_warped = config.get("model_type", "").startswith(("convnext", "resnet", "regnet", "cvt")) and side >= 384
        known["size"] = _size(side, side / resized * (1 if is_warped else view.get("crop_pct") or 1))
    return known


def described_by(folder: Path, preprocessing: Known | None = None) -> Described:
    """`preprocessing` is given where the library's own processor was probed."""
    config, view = read_config(folder / CONFIG), read_config(folder / PROCESSOR)
    try:
        names = config.get("id2label") or config.get("label_names")
        names = [str(names[key]) for key in sorted(names, key=int)] if isinstance(names, dict) else names
        return Described(
            _by_keys(config, view) if preprocessing is None else preprocessing,
            names if names and names[0] != "LABEL_0" else None,
            config.get("problem_type") == "multi_label_classification",
        )
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise HanetError(f"the JSON files in {folder} are not as timm or transformers saves them: {error!r}") from error
