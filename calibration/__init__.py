"""What is fitted on frames for a bundle: the INT8 graph, the threshold and the prefilter's limits."""

from .deployment import Deployment, deploy
from .int8 import calibrate
from .layer_repair import repair
from .prefilter import fit_prefilter
from .threshold import tune

__all__ = ["Deployment", "calibrate", "deploy", "fit_prefilter", "repair", "tune"]
