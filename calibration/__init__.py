"""What is fitted on frames for a bundle: the INT8 graph, the threshold and the prefilter's cuts."""

from .int8 import calibrate
from .layer_repair import repair
from .prefilter import fit_prefilter
from .threshold import tune

__all__ = ["calibrate", "fit_prefilter", "repair", "tune"]
