import cv2
import numpy as np
import pytest
from tools import hanet

from hanet.edge.imaging.field import field_diameter, shown
from hanet.edge.imaging.frames import disc


def picture(diameter, side=320):
    """A lit field, with a name burnt into a corner."""
    lit = np.full((side, side, 3), (180, 90, 60), np.uint8) * disc(side, side, diameter)[..., None]
    return cv2.putText(lit, "NAME", (1, 12), 0, 0.4, (255, 255, 255), 1)


@pytest.mark.parametrize(("diameter", "share"), [(280, 0.875), (352, 1.1), (0, 0)])
def test_the_lit_field_is_measured_without_the_text_beside_it(diameter, share):
    assert field_diameter([picture(diameter)] * 3) == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize("mask", [0, 280, 352, 480])
@pytest.mark.parametrize("diameter", [200, 352, 0])
def test_no_corner_text_is_shown_whatever_the_mask(diameter, mask):
    visible = shown(picture(diameter), mask)
    assert not visible[:14, :40].any()
    assert visible[disc(320, 320, min(diameter or 352, mask or 352) - 10)].all()


def test_dark_blood_at_the_fields_edge_is_shown():
    frame = picture(352)
    frame[40:, :200] = np.minimum(frame[40:, :200], 14)
    visible, inside = shown(frame, 0), disc(320, 320, 330)
    assert (visible[inside] == frame[inside]).all()
    assert not visible[:14, :40].any()


def test_text_opposite_a_field_that_is_off_centre_is_not_shown():
    frame = np.zeros((320, 320, 3), np.uint8)
    frame[60:260, :200] = picture(200, 200)
    assert not shown(cv2.putText(frame, "NAME", (240, 160), 0, 0.5, (255, 255, 255), 1), 0)[:, 220:].any()


def test_a_mask_cannot_be_measured_without_frames(checkpoint, tmp_path):
    assert (
        "needs frames" in hanet("export", checkpoint, "--out", tmp_path / "b", "--mask-diameter=auto", status=2).stderr
    )
