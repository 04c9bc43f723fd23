"""Where lesions are: from a folder of masks or of YOLO text, or from COCO JSON or CVAT XML."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias
from xml.etree import ElementTree

import numpy as np

from ..edge.core.errors import HanetError, explained, listing
from ..edge.core.lazy import cv2
from ..edge.imaging.frames import Floats, check_pixels
from ..edge.imaging.image_files import read_image
from ..edge.sources import is_image, visible_files
from .metrics import Flags

SUFFIXES, FOLDERS = (".json", ".xml"), ("masks", "labels")
_MAX_BYTES = 256 << 20
_NAME_FILES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml")
_MASK_ENDING = re.compile(r"[-_ .](mask|gt|seg|segmentation)$")
_MALFORMED = ValueError, LookupError, TypeError, AttributeError, ElementTree.ParseError, RecursionError


@dataclass(frozen=True)
class Place:
    """One lesion, or all those of a mask."""

    label: str | None
    draw: Callable[[int, int], Flags] | None
    """On a picture of that height and width. A label for the whole picture has none."""


Places: TypeAlias = dict[str, list[Place]]
"""By the name that the source has for each picture."""


def _polygons(outlines: Sequence[Floats], height: int, width: int) -> Flags:
    """Their points are shares of the width and the height."""
    from pycocotools import mask

    points = [(each.reshape(-1, 2) * (width, height)).ravel().tolist() for each in outlines]
    return np.asarray(mask.decode(mask.merge(mask.frPyObjects(points, height, width))) > 0)


def _outlined(label: str, outlines: Sequence[Any], width: float = 1, height: float = 1) -> Place:
    shares = [np.array(each, float).reshape(-1, 2) / (width, height) for each in outlines]
    if not all(len(each) > 2 and np.abs(each - 0.5).max() <= 1 for each in shares):
        raise ValueError("an outline has under three points, or lies far outside its picture")
    return Place(label, partial(_polygons, shares))


def _box(left: float, top: float, right: float, bottom: float) -> Floats:
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]])


def _fitted(name: object, read: Callable[[], Flags], height: int, width: int) -> Flags:
    with explained(f"the mask of {name} cannot be read", *_MALFORMED):
        mask = read()
    if abs(mask.shape[0] * width / (mask.shape[1] * height) - 1) > 0.02:
        raise HanetError(f"the mask {name} is {mask.shape[1]} x {mask.shape[0]}, and its picture {width} x {height}")
    return np.asarray(cv2.resize(mask.astype(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST_EXACT) > 0)


def _mask_file(path: Path) -> Flags:
    """Any colour but black. JPEG leaves faint ones around an edge."""
    levels = read_image(path).max(2)
    return np.asarray(levels > (max(levels.max() // 2, 16) if path.suffix.lower() in (".jpg", ".jpeg") else 0))


def _run_lengths(code: Any) -> Flags:
    from pycocotools import mask

    check_pixels("it", *code["size"])
    packed = code if isinstance(code["counts"], str) else mask.frPyObjects(code, code["size"][0], code["size"][1])
    return np.asarray(mask.decode(packed) > 0)


def _coco(path: Path) -> Places:
    content = json.loads(path.read_bytes())
    names, images = ({each["id"]: each for each in content[part]} for part in ("categories", "images"))
    found: Places = {image["file_name"]: [] for image in images.values()}
    for each in content["annotations"]:
        image, label, shape = images[each["image_id"]], names[each["category_id"]]["name"], each.get("segmentation")
        if isinstance(shape, dict):
            place = Place(label, partial(_fitted, image["file_name"], partial(_run_lengths, shape)))
        else:
            left, top, width, height = (0,) * 4 if shape else each["bbox"]
            place = _outlined(
                label, shape or [_box(left, top, left + width, top + height)], image["width"], image["height"]
            )
        found[image["file_name"]].append(place)
    return found


def _cvat_mask(shape: dict[str, str], width: int, height: int) -> Flags:
    """Its runs are row by row, within its own box."""
    check_pixels("it", width, height)
    runs, mask = np.array(shape["rle"].split(","), int), np.zeros((height, width), bool)
    box = mask[int(shape["top"]) :, int(shape["left"]) :][: int(shape["height"]), : int(shape["width"])]
    if runs.sum() != box.size:
        raise ValueError("its runs do not fill its box")
    box[:] = np.repeat(np.arange(len(runs)) % 2, runs).reshape(box.shape)
    return mask


def _cvat_place(shape: ElementTree.Element, image: dict[str, str]) -> Place:
    given, sides = shape.attrib, (int(image["width"]), int(image["height"]))
    if shape.tag == "mask":
        return Place(given["label"], partial(_fitted, image["name"], partial(_cvat_mask, given, *sides)))
    if shape.tag == "polygon":
        return _outlined(given["label"], [re.split("[,;]", given["points"])], *sides)
    if shape.tag == "box":
        points = _box(*(float(given[name]) for name in ("xtl", "ytl", "xbr", "ybr"))) @ (1, 1j)
    elif shape.tag == "ellipse":
        x, y, wide, high = (float(given[name]) for name in ("cx", "cy", "rx", "ry"))
        angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
        points = x + wide * np.cos(angles) + 1j * (y + high * np.sin(angles))
    else:  # A tag, a point or a line has no area.
        return Place(given["label"], None)
    points = points.mean() + (points - points.mean()) * np.exp(1j * np.radians(float(given.get("rotation", 0))))
    return _outlined(given["label"], [np.column_stack([points.real, points.imag])], *sides)


def _cvat(path: Path) -> Places:
    if not (images := ElementTree.parse(path).getroot().findall("image")):
        raise ValueError("it has no <image>: export it as 'CVAT for images'")
    return {image.attrib["name"]: [_cvat_place(shape, image.attrib) for shape in image] for image in images}


def _yolo_names(folder: Path) -> dict[str, str]:
    import yaml

    near = (above / name for above in (folder, *folder.absolute().parents[:2]) for name in _NAME_FILES)
    if not (path := next(filter(Path.is_file, near), None)):
        return {}
    with explained(f"{path} does not name YOLO's classes", yaml.YAMLError, *_MALFORMED):
        text = path.read_text(encoding="utf-8-sig")
        names = yaml.safe_load(text)["names"] if path.suffix == ".yaml" else text.strip().splitlines()
        return {
            str(n): str(name).strip() for n, name in (names.items() if isinstance(names, dict) else enumerate(names))
        }


def _yolo(path: Path, names: dict[str, str]) -> Iterator[Place]:
    with explained(f"{path} is not YOLO text, a class and a box or an outline in shares of the picture", *_MALFORMED):
        for label, *numbers in filter(None, map(str.split, path.read_text(encoding="utf-8-sig").splitlines())):
            x, y, width, height = (points := np.array(numbers, float))[:4]
            box = _box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
            yield _outlined(names.get(label, label), [box if len(points) < 6 else points])


def read_places(path: Path) -> Places:
    if path.is_dir():
        files = {file.relative_to(path).as_posix(): file for file in visible_files(path)}
        if texts := {name: f for name, f in files.items() if f.suffix.lower() == ".txt" and f.name not in _NAME_FILES}:
            names = _yolo_names(path)
            return {name: list(_yolo(file, names)) for name, file in texts.items()}
        masks = ((name, file) for name, file in files.items() if is_image(file))
        return {name: [Place(None, partial(_fitted, file, partial(_mask_file, file)))] for name, file in masks}
    if path.suffix.lower() not in SUFFIXES or path.stat().st_size > _MAX_BYTES:
        raise HanetError(f"{path} is no folder of masks or YOLO text, nor COCO JSON or CVAT XML of up to 256 MB")
    kind, read = ("COCO JSON", _coco) if path.suffix.lower() == ".json" else ("CVAT XML", _cvat)
    with explained(f"{path.name} cannot be read as {kind}", *_MALFORMED):
        return read(path)


def matched(places: Places, files: Sequence[str]) -> dict[str, list[Place]]:
    """By each file's name without its suffix or, where several share that, by the folders above it too."""

    def upwards(name: str) -> list[str]:
        path = PurePosixPath(name.replace("\\", "/").casefold())
        return [_MASK_ENDING.sub("", path.stem), *path.parts[-2::-1]]

    ours, theirs, found = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list), {}
    for index, names in ((ours, files), (theirs, places)):
        for name in names:
            index[upwards(name)[0]].append(name)
    for stem, own in ours.items():
        for file in own if (fits := theirs[stem]) else ():
            if file in places or len(own) == len(fits) == 1:
                found[file] = places[file if file in places else fits[0]]
            elif len(near := [name for name in fits if upwards(name)[:2] == upwards(file)[:2]]) == 1:
                found[file] = places[near[0]]
            elif near or len(fits) == 1:
                raise HanetError(f"{listing(fits, 3)} could show the lesions of {listing(own, 3)}: name them apart")
    return found
