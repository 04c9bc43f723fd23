"""What `manifest.json` holds. It is a stored format: a change needs a new version, and a step in `formats.py`."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from ..core.clock import utc_now
from ..core.files import sha256_text
from .criteria import Criteria
from .model import Baseline, Classes, Imported, Network, Preprocessing
from .prefilter_records import PrefilterRecord, ScreenRecord
from .profile import Profile, ProfileSource
from .readout import Readout
from .record import Precision as Precision
from .record import Record as Record
from .record import Sha256
from .record import Used as Used

FORMAT_VERSION = 4
UNTUNED_THRESHOLD = 0.5
MOST_MODELS = 8
SYNTHETIC_MODEL = "synthetic model"

Verdict: TypeAlias = Literal["pass", "fail", "inconclusive"]
Shortcut: TypeAlias = Literal["prefilter", "screen", "alarm"]
SHORTCUT_WORDS: dict[str, str] = {"prefilter": "the prefilter", "screen": "the screen", "alarm": "the alarm rule"}
Part: TypeAlias = Literal["calibration", "tune", "verify"]
Setting: TypeAlias = Literal["normalisation", "channels", "size", "mask"]
Origin: TypeAlias = Literal["stated", "recorded", "measured", "default", "trained"]
"""Of a setting: an option, the model's files, its BatchNorm statistics, RGB and no mask, or `hanet train`."""


ByClass: TypeAlias = dict[str, Annotated[float, Field(gt=0, le=1)]]


class Combination(Record):
    """The manifest of a bundle of several models: their folders."""

    format_version: Literal[4] = 4
    models: tuple[Annotated[str, Field(pattern=r"^\w[\w-]*$")], ...] = Field(min_length=2, max_length=MOST_MODELS)


class Graph(Record):
    sha256: Sha256
    max_score_error: float | None = None
    """Against the original model, for the float graphs."""


class LogOddsError(Record):
    """INT8's log odds minus FP32's, over held-out frames or, after a repair, over the repair's."""

    frames: int
    shift: float
    deviation: float
    largest: float
    backend: str
    processor: str


class Calibration(Record):
    used: Used
    fitted_frames: int
    log_odds_error: LogOddsError
    float_layers: tuple[str, ...] = ()
    """Those that a repair has moved to float."""
    unquantised: tuple[str, ...] = ()
    """The convolutions and matrix products that never were in INT8."""
    crop: str | None = None


class EngineRecord(Record):
    backend: str
    backend_version: str
    processor: str
    precision: Precision
    graph_sha256: Sha256
    file: Annotated[str, Field(pattern=r"^(engines/)?\w[\w.-]*$")]
    sha256: Sha256
    convolutions: dict[str, int] = Field(default_factory=dict)
    """How many convolutions the backend compiled in each precision, as read back from it."""
    embedding: bool = False
    """Whether it was built to give the network's pooled features."""
    frame_ms: float | None = None
    """Its time for a frame, when it was timed by turns with the other backends' engines."""

    @property
    def key(self) -> tuple[str, str, str, str]:
        return self.graph_sha256, self.backend, self.backend_version, self.processor


class AlarmRule(Record):
    """A frame at the threshold is flagged if `needed` of the last `window` frames are; one at `at_once` always is."""

    needed: int = Field(ge=2)
    window: int = Field(ge=2, le=100)
    at_once: float = Field(gt=0, le=1)
    fps: float

    def __str__(self) -> str:
        return f"{self.needed} of {self.window} frames, or one that scores {self.at_once:.4g}"

    @property
    def sha256(self) -> str:
        return sha256_text(self.model_dump_json())


class Threshold(Record):
    value: float = Field(gt=0, le=1)
    wanted_sensitivity: float | None
    sensitivity: float | None
    """Those two are None if it was tuned on normal recordings alone."""
    specificity: float
    used: Used
    crop: str | None = None
    false_findings_per_hour: float | None = None
    """The most that was wanted, if it was tuned on recordings."""
    alarm: AlarmRule | None = None
    by_class: ByClass = Field(default_factory=dict)
    """If several classes are flagged: the threshold of each one's own score."""


class VerdictRecord(Record):
    verdict: Verdict
    graph_sha256: Sha256
    backend: str
    processor: str
    engine_sha256: Sha256
    threshold: float
    frames_sha256: Sha256
    limits: dict[str, float]
    weak_reference: bool = False
    """The failure was the model's, not the engine's, so it holds for every engine."""
    speedup: float | None = None
    """For INT8: how many times as fast as the backend's float engine it ran."""
    time: str = Field(default_factory=utc_now)
    crop: str | None = None
    specificity: float | None = None
    minimums: tuple[float, float] = (0.0, 0.0)
    """The sensitivity and the specificity that were asked for."""
    against: Sha256 | None = None
    """The model that was the reference, if it was another bundle's."""
    screen: tuple[Sha256, Verdict] | None = None
    prefilter: tuple[Sha256, Verdict] | None = None
    alarm: tuple[Sha256, Verdict] | None = None
    """Each shortcut that was gated with the engine, and the verdict on them all together."""
    needs_shortcuts: bool = False
    """It passed with them, and did not without."""
    fps: float | None = None
    """Of the recordings that it was earned on. None if they were single frames."""
    criteria: Criteria | None = None
    reached: dict[str, float] = Field(default_factory=dict)
    """The figures that were judged, so that stricter criteria can void a pass."""
    falls_short: bool = False
    """The failure was the model's at this threshold, so there it holds for every engine."""
    inferior: bool = False
    """To the network that it was judged against. That holds for every engine and threshold."""
    seal: Sha256 | None = None
    """A hash of the verdict with what it judged, so that an edit of either voids it."""
    sealed_by_gate: bool = True
    """Otherwise its seal shows nothing of edits before it was sealed, and its crop is not known."""

    @property
    def shortcuts(self) -> dict[Shortcut, tuple[str, Verdict]]:
        named: dict[Shortcut, tuple[str, Verdict] | None]
        named = {"prefilter": self.prefilter, "screen": self.screen, "alarm": self.alarm}
        return {name: judged for name, judged in named.items() if judged}

    def passed(self, fitted: Mapping[Shortcut, str]) -> set[Shortcut]:
        """Of those shortcuts, by their hashes."""
        return {name for name, sha256 in fitted.items() if self.shortcuts.get(name) == (sha256, "pass")}

    def bears_on(self, key: tuple[str, str, str], threshold: float) -> bool:
        everywhere = self.weak_reference or self.inferior
        return everywhere or (self.threshold == threshold if self.falls_short else self.key == key)

    def as_wide_as(self, earlier: "VerdictRecord") -> bool:
        """Whether it judged all that the other did. Single frames say nothing of what failed on recordings."""
        return (self.against, self.crop) == (earlier.against, earlier.crop) and earlier.fps in (None, self.fps)

    def overturns(self, earlier: "VerdictRecord") -> bool:
        """A failure revokes the passes that it bears on, and a pass lifts the failures that bear on it."""
        if (self.verdict, earlier.verdict) == ("pass", "fail"):
            return self.as_wide_as(earlier) and earlier.bears_on(self.key, self.threshold)
        return (self.verdict, earlier.verdict) == ("fail", "pass") and self.bears_on(earlier.key, earlier.threshold)

    @property
    def key(self) -> tuple[str, str, str]:
        return self.graph_sha256, self.backend, self.processor


class Teacher(Record):
    """The bundle whose scores a distilled model has learnt."""

    name: str
    model_sha256: Sha256
    threshold: float = Field(gt=0, le=1)
    by_class: ByClass = Field(default_factory=dict)
    """Those serve until the student is tuned."""


class Offset(Record):
    """How far the graphs' heat maps lay right of and below what they showed, as shares of the side."""

    x: float = Field(ge=-0.5, le=0.5)
    y: float = Field(ge=-0.5, le=0.5)
    frames: int = Field(gt=0)


class Manifest(Record):
    format_version: Literal[4] = 4
    created: str = Field(default_factory=utc_now)
    created_by: str = Field(default_factory=lambda: f"hanet-edge {version('hanet-edge')}")
    name: str | None = None
    version: str | None = None
    """The user's own, for the model."""
    checkpoint_sha256: Sha256
    weights_sha256: Sha256
    state_dict: str | None = None
    """Which one was exported, if the checkpoint holds several."""
    trained: Used = Used()
    """What `hanet train` learnt from, or chose its epoch on."""
    validated: Used = Used()
    """The part of that which only chose the epoch, so that a threshold may still be tuned on it."""
    synthetic: bool = False
    untrained: bool = False
    network: Network | Baseline | Imported
    classes: Classes = Classes()
    preprocessing: Preprocessing
    origins: dict[Setting, Origin] = Field(default_factory=dict)
    reproduced: int = 0
    """How many scores from the user's own pipeline it was held to."""
    heat_map_offsets: dict[ProfileSource, Offset] = Field(default_factory=dict)
    graphs: dict[Precision, Graph]
    calibration: Calibration | None = None
    engines: tuple[EngineRecord, ...] = ()
    threshold: Threshold | None = None
    verdicts: tuple[VerdictRecord, ...] = ()
    gated: Used = Used()
    """Every frame and case that a gate has run on. A repair refuses them."""
    prefilter: PrefilterRecord | None = None
    screen: ScreenRecord | None = None
    teacher: Teacher | None = None
    profiles: dict[ProfileSource, Profile] = Field(default_factory=dict)
    gate_profiles: dict[Sha256, Profile] = Field(default_factory=dict)
    """Of each set of frames on which a pass stands."""
    criteria: Criteria | None = None
    loosened: tuple[str, ...] = ()
    """Each time that they were, in words."""
    split: dict[Part, tuple[str, ...]] = Field(default_factory=dict)
    """How `deploy` divided a labelled set: the hashes of each part's cases."""

    @property
    def learnt(self) -> Used:
        """What shaped its weights."""
        return self.trained - self.validated

    @property
    def model_hashes(self) -> dict[str, str]:
        """What makes a model the same one, whichever engine runs it."""
        return {
            "checkpoint": self.checkpoint_sha256,
            "weights": self.weights_sha256,
            "network": sha256_text(self.network.model_dump_json(), self.classes.model_dump_json()),
            "preprocessing": self.preprocessing.sha256,
        }

    @property
    def model_sha256(self) -> str:
        return sha256_text(*self.model_hashes.values())

    def sealed(self, verdict: VerdictRecord) -> VerdictRecord:
        judged = verdict.model_dump_json(exclude={"seal", "time"}, exclude_defaults=True)
        alarm = self.threshold.alarm.model_dump_json() if self.threshold and self.threshold.alarm else ""
        by_class = "".join(map(repr, sorted(self.readout.by_class.items())))
        return verdict.model_copy(update={"seal": sha256_text(self.model_sha256, judged, alarm + by_class)})

    def upholds(self, verdict: VerdictRecord) -> bool:
        """Whether it is whole, and its figures meet the criteria as they now stand."""
        reached, tuned = dict(verdict.reached), self.threshold
        if not reached and verdict.specificity is not None:  # Before criteria, a gate recorded no more than this.
            reached["specificity"] = verdict.specificity
        if not verdict.reached and tuned and tuned.sensitivity is not None and tuned.false_findings_per_hour is None:
            reached["sensitivity"] = max(tuned.sensitivity, verdict.minimums[0])
        criteria = self.criteria_in_force
        unmeasured = criteria.max_false_findings_per_hour is not None and "false_findings_per_hour" not in reached
        return verdict.seal == self.sealed(verdict).seal and not (unmeasured or criteria.unmet(reached))

    @property
    def own_threshold(self) -> float:
        return self.threshold.value if self.threshold else self.teacher.threshold if self.teacher else UNTUNED_THRESHOLD

    @property
    def readout(self) -> Readout:
        tuned, output = self.threshold or self.teacher, getattr(self.network, "output", None)
        return Readout(self.classes, self.own_threshold, tuned.by_class if tuned else {}, output)

    @property
    def failed_shortcuts(self) -> set[str]:
        """By their hashes. A failure holds behind every engine, until a pass that judged as much."""
        failures: list[tuple[str, VerdictRecord]] = []
        for verdict in self.verdicts:
            for sha256, said in verdict.shortcuts.values():
                if said == "pass":
                    failures = [(own, old) for own, old in failures if own != sha256 or not verdict.as_wide_as(old)]
                failures += [(sha256, verdict)] * (said == "fail")
        return {sha256 for sha256, _ in failures}

    @property
    def criteria_in_force(self) -> Criteria:
        """Its own, or the defaults; and whatever a gate has asked beyond them."""
        criteria = self.criteria or Criteria()
        for verdict in self.verdicts:
            floors = dict(zip(("min_sensitivity", "min_specificity"), verdict.minimums, strict=True))
            criteria = criteria.tightened(verdict.criteria or criteria.model_copy(update=floors))
        return criteria

    def profiles_with(self, frames_sha256: str = "", profile: Profile | None = None) -> tuple[Profile, ...]:
        """A frame is familiar if it lies inside any of these, once those frames have passed with that profile.

        Nothing shows that the model works on unlabelled frames, so the calibration's serves only while alone.
        """
        passed = {
            verdict.frames_sha256
            for verdict in self.verdicts
            if (verdict.verdict, verdict.threshold) == ("pass", self.own_threshold)
        }
        gated = {name: each for name, each in self.gate_profiles.items() if name in passed}
        gated |= {frames_sha256: profile} if profile else {}
        tuned = (each for source, each in self.profiles.items() if source != "calibration")
        return (*tuned, *gated.values()) or tuple(self.profiles.values())

    @property
    def known_profiles(self) -> tuple[Profile, ...]:
        return self.profiles_with()

    @property
    def model_name(self) -> str:
        pruned = "pruned " if isinstance(self.network, Network) and self.network.pruned else ""
        return pruned + " ".join(filter(None, (self.name or self.network.name, self.version)))

    @property
    def has_activation_map(self) -> bool:
        """A classifier's heat map. A model that is taught where lesions are has no offset to undo."""
        return not isinstance(self.network, Imported) or (self.network.heat_map and not self.network.output)

    @property
    def heat_map_offset(self) -> tuple[float, float] | None:
        """What engines undo. One set's few cases give it only roughly, so every step's frames count."""
        measured = self.heat_map_offsets.values()
        if not (frames := sum(each.frames for each in measured)):
            return None
        return sum(e.x * e.frames for e in measured) / frames, sum(e.y * e.frames for e in measured) / frames

    @property
    def title(self) -> str:
        return f"{self.model_name} at {self.preprocessing.size} pixels"

    @property
    def warnings(self) -> list[str]:
        """What must be said wherever this model shows."""
        warnings = ["untrained model, for timing alone"] if self.untrained else []
        return [*warnings, SYNTHETIC_MODEL] if self.synthetic else warnings
