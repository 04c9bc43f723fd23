"""What a bundle's screen does to an engine's results on a labelled set."""

import numpy as np

from ..edge import Progress
from ..edge.bundle.readout import logit
from ..edge.imaging.frames import Floats
from ..edge.inference.screens import ScreenSpec
from ..edge.pipeline.batching import RunningModel
from ..edge.pipeline.familiarity import Familiarity
from ..edge.pipeline.screen import clears
from .metrics import Flags
from .scoring import Frames


def screened_out(screen: ScreenSpec, known: Familiarity, frames: Frames, progress: Progress) -> Flags:
    """The frames that it may skip. A run audits a few of them, which this does not count on."""
    own = screen.engine.bundle.manifest
    known_to_small = Familiarity(own.known_profiles)
    with screen.engine.open(progress) as engine:
        small, cut = RunningModel.in_process(engine, own), screen.record.cut
        return np.array(
            [
                clears(small.of_frame(frame), cut, known_to_small)
                and not known.of_picture(frames.preprocessing.small_copy(frame))
                for frame in progress.track(frames, "Scoring with the screen", len(frames.samples))
            ]
        )


def behind_screen(log_odds: Floats, skipped: Flags, threshold: float) -> Floats:
    """A skipped frame raises no flag, so it ranks below every frame that does."""
    return np.where(skipped, np.minimum(log_odds, logit(threshold) - 1e-3), log_odds)
