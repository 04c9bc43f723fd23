"""Labelled sets, metrics, the release gate and the synthetic study."""

from .criteria import Limits
from .label_rows import LabelOptions
from .labels import read_labels
from .verification import verify

__all__ = ["LabelOptions", "Limits", "read_labels", "verify"]
