import json
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco
from tools import SIZE, some_frames

from hanet.edge import Crop, HanetError
from hanet.edge.bundle.model import Classes, Preprocessing
from hanet.edge.core.progress import SILENT
from hanet.evaluation import LabelOptions, read_labels
from hanet.evaluation.localisation import Pointed, localisation
from hanet.evaluation.scoring import Frames

WIDE = 128
MASK = np.zeros((SIZE, WIDE), bool)
MASK[24:48, 32:64] = True
OUTLINE = [32, 24, 64, 24, 64, 48, 32, 48]


@pytest.fixture
def labels(tmp_path):
    (tmp_path / "images").mkdir()
    for name, frame in zip(("A.1", "b"), some_frames(2, WIDE), strict=True):
        Image.fromarray(frame[:SIZE]).save(tmp_path / "images" / f"{name}.png")
    (tmp_path / "labels.csv").write_text("file,label\nimages/A.1.png,ulcer\nimages/b.png,normal")
    return tmp_path / "labels.csv"


def written(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(content) if isinstance(content, str) else Image.fromarray(content).save(path)
    return path


def as_coco(folder, *annotations):
    images = [
        {"id": n, "file_name": name, "width": WIDE, "height": SIZE} for n, name in enumerate(["A.1.png", "b.png"])
    ]
    categories = [{"id": 7, "name": "Ulcer"}, {"id": 8, "name": "polyp"}]
    own = [{"image_id": 0, "category_id": 7} | each for each in annotations]
    return written(folder / "c.json", json.dumps({"images": images, "categories": categories, "annotations": own}))


def as_cvat(folder, shape):
    images = (f'<image name="{name}" width="{WIDE}" height="{SIZE}">' for name in ("A.1.png", "b.png"))
    return written(
        folder / "c.xml", "<annotations>{}{}</image>{}</image></annotations>".format(next(images), shape, *images)
    )


def as_yolo(folder, line):
    written(folder / "data.yaml", "names:\n  0: polyp\n  1: ulcer\n")
    return written(folder / "labels" / "A.1.txt", line).parent.parent


def run_lengths():
    code = coco.encode(np.asfortranarray(MASK))
    return code | {"counts": code["counts"].decode()}


def lesion(data):
    return next(s for s in data.samples if s.kind == "lesion").lesion(Classes(), SIZE, WIDE)


SETS = {
    "yolo box": lambda to: as_yolo(to, "\ufeff1 0.375 0.375 0.25 0.25\r\n\r\n0 0.8 0.8 0.1 0.1 0.93\r\n"),
    "yolo outline": lambda to: as_yolo(to, "1 .25 .25 .5 .25 .5 .5 .25 .5"),
    "coco box": lambda to: as_coco(to, {"bbox": [32, 24, 32, 24]}, {"bbox": [0, 0, 9, 9], "category_id": 8}),
    "coco outline": lambda to: as_coco(to, {"bbox": [0, 0, 99, 90], "segmentation": [OUTLINE]}),
    "coco runs": lambda to: as_coco(to, {"segmentation": run_lengths()}),
    "cvat box": lambda to: as_cvat(to, '<box label="ulcer" xtl="36" ytl="20" xbr="60" ybr="52" rotation="90"/>'),
    "cvat outline": lambda to: as_cvat(to, '<polygon label="ulcer" points="32,24;64,24;64,48;32,48"/>'),
    "cvat runs": lambda to: as_cvat(
        to, '<mask label="ulcer" rle="32, 768" left="32" top="23" width="32" height="25"/>'
    ),
}


@pytest.mark.parametrize("form", SETS)
def test_a_set_with_places_is_read_by_itself(form, labels):
    data = read_labels(SETS[form](labels.parent))
    assert (data.counts(), data.problems()) == ({"ulcer": 1, "normal": 1, "other": 0}, [])
    assert "1 pictures have no annotation, and so count as normal." in data.notes
    np.testing.assert_array_equal(lesion(data), MASK)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("A.1.png", MASK),
        ("a.1_MASK.PNG", MASK.astype(np.uint8)),
        ("A.1.jpg", MASK * np.uint8(255)),
        ("A.1.png", (MASK[..., None] * np.uint8([0, 9, 0])).repeat(2, 0).repeat(2, 1)),
    ],
)
def test_masks_beside_a_table_give_each_lesions_area(name, pixels, labels):
    written(labels.parent / "masks" / name, pixels)
    np.testing.assert_array_equal(lesion(data := read_labels(labels)), MASK)
    view = Preprocessing(size=64, mask_diameter=0)
    areas = [Frames(data, view, SILENT, crop).areas.tolist() for crop in (None, Crop(0, 0, 64, 96))]
    assert areas == [[1 / 16, 0], [1 / 8, 0]]
    assert lesion(read_labels(labels, LabelOptions(places="none"))) is None


def test_places_may_be_named_for_a_table(labels):
    ellipse = as_cvat(labels.parent, '<ellipse label="u" cx="60" cy="40" rx="30" ry="10"/><tag label="u"/>')
    assert lesion(read_labels(labels, LabelOptions(places=ellipse))).sum() == pytest.approx(np.pi * 300, rel=0.02)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda to: as_yolo(to, "1 48 36 32 24") / "labels", "A.1.txt is not YOLO text"),
        (lambda to: written(to / "c.json", "[]"), "cannot be read as COCO JSON"),
        (lambda to: written(to / "c.xml", "<annotations><track/></annotations>"), "CVAT for images"),
        (lambda to: written(to / "m" / "A.1.png", MASK.T).parent, "is 96 x 128, and its picture 128 x 96"),
    ],
)
def test_places_that_cannot_be_read_are_named(write, message, labels):
    with pytest.raises(HanetError, match=message):
        lesion(read_labels(labels, LabelOptions(places=write(labels.parent))))


def test_hits_and_moves_are_counted():
    square, cam = MASK[:, :SIZE], MASK[:, :SIZE].astype(float)
    reference = {place: Pointed.of(cam, square, square, None) for place in range(3)}
    moved = [np.roll(cam, by, 1) for by in (0, 8, 32)]
    engine = {place: Pointed.of(each, each > 0, square, None) for place, each in enumerate(moved)}
    found = SimpleNamespace(**localisation(reference, engine, np.ones(3, bool)))
    assert (found.peak_on_lesion.value, found.reference_peak_on_lesion, found.by_chance) == (2 / 3, 1, 1 / 12)
    assert (found.median_overlap, found.least_overlap) == (0.6, 0)
    assert (found.median_shift, found.largest_shift) == (8 / SIZE, 32 / SIZE)
