"""The two hand-crafted methods that the HAnet paper compares. They are measured, and never deployed."""

from ..tables import key
from .bag_of_words import BagOfWords
from .colour_words import ColourWords
from .spatial_pyramid import SpatialPyramid

__all__ = ["HAND_CRAFTED", "BagOfWords", "hand_crafted"]

HAND_CRAFTED: dict[str, type[BagOfWords]] = {"spm-bow-svm": SpatialPyramid, "colour-words": ColourWords}


def hand_crafted(name: str) -> type[BagOfWords] | None:
    spelt = key(name).replace("color", "colour")
    return next((method for own, method in HAND_CRAFTED.items() if spelt in (key(own), key(method.name))), None)
