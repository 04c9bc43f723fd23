"""A seeded, synthetic capsule study with its labels. It exercises the tools, and says nothing about patients."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from ..edge.core.lazy import cv2
from ..edge.imaging.frames import Floats, Image, disc, encode_jpeg
from ..edge.rendering.spreadsheets import csv_bytes

ULCER_AREAS = ((0.005, 0.01), (0.01, 0.025), (0.025, 0.05), (0.05, 0.09))
"""The HAnet paper's four sizes, as shares of the frame."""
_CONTRACTION_SPACING = 14
_BREATH = 0.05


@dataclass(frozen=True)
class Ulcer:
    x: float
    y: float
    area: float
    stretch: float = 1.0
    angle: float = 0.0


@dataclass
class Shot:
    """What one frame shows. Positions are in frame widths, from the centre."""

    pan: list[float]
    lumen: list[float]
    lumen_radius: float
    gain: float
    resting: bool
    bubbles: list[list[float]]
    """Each one's x, y and radius."""
    closure: float = 0.0
    contraction: bool = False
    """True on the frame where the lumen is most closed."""
    haze: float = 0.0
    ulcer: Ulcer | None = None


class SyntheticStudy:
    """The capsule moves and rests by turns. Ulcers pass by or appear during a rest, and the lumen contracts.

    Breathing, turns to the wall, turbid fluid and flickering light imitate contractions, so no one feature finds them.
    """

    def __init__(
        self, seed: int, frames: int, *, size: int = 160, ulcer_every: int = 80, contraction_every: int = 100
    ) -> None:
        self.seed, self.size = seed, size
        random = np.random.default_rng([seed, 0])
        self.shots = _travel(random, frames)
        _add_breathing(random, self.shots)
        _add_contractions(random, self.shots, contraction_every)
        _add_ulcers(random, self.shots, ulcer_every, seed)
        side = 2 * size
        self._texture = sum(
            weight * _noise(random, side, cells) for cells, weight in ((5, 0.07), (14, 0.05), (60, 0.035))
        )
        self._tint = (np.array([196, 112, 78]) + random.normal(0, (7, 6, 6))).astype(np.float32)
        self._y, self._x = (np.mgrid[:size, :size].astype(np.float32) + 0.5) / size - 0.5
        self._light = (1 - 1.1 * (self._x**2 + self._y**2)) * disc(size, size, 1.08 * size)
        self._sensor = random.normal(0, 1.5, (side, side, 3)).astype(np.float32)

    @property
    def contractions(self) -> list[int]:
        return [index for index, shot in enumerate(self.shots) if shot.contraction]

    @property
    def lesions(self) -> list[range]:
        """Each ulcer's run of frames."""
        edges = np.flatnonzero(np.diff([0, *(shot.ulcer is not None for shot in self.shots), 0]))
        return [range(start, end) for start, end in edges.reshape(-1, 2)]

    def __iter__(self) -> Iterator[Image]:
        return (self.render(shot, index) for index, shot in enumerate(self.shots))

    def render(self, shot: Shot, index: int) -> Image:
        size = self.size
        shift = np.array([[1, 0, shot.pan[0] * size % (2 * size)], [0, 1, shot.pan[1] * size % (2 * size)]])
        texture = cv2.warpAffine(np.asarray(self._texture), shift, (size, size), borderMode=cv2.BORDER_WRAP)
        dx, dy = self._x - shot.lumen[0], self._y - shot.lumen[1]
        distance = np.hypot(dx, dy)
        radius = shot.lumen_radius * (1 - shot.closure) + 1e-3
        depth = 1 - 0.85 / (1 + (distance / radius) ** 4)
        folds = 1 - 0.22 * shot.closure * (1 + np.cos(9 * np.arctan2(dy, dx))) * np.exp(-distance / 0.22)
        image = ((1 + texture) * depth * folds)[..., None] * self._tint
        if shot.ulcer:
            image = self._with_ulcer(image, shot.ulcer, texture)
        if shot.haze:
            image += shot.haze * (np.array([140, 112, 48], np.float32) - image)
        for x, y, bubble in shot.bubbles:
            ring = np.exp(-(((np.hypot(self._x - x, self._y - y) - bubble) / 0.006) ** 2))
            image *= (1 + 0.3 * ring)[..., None]
        top, left = np.random.default_rng([self.seed, 1, index]).integers(size, size=2)
        image = image * (shot.gain * self._light)[..., None] + self._sensor[top : top + size, left : left + size]
        return np.asarray(image.clip(0, 255), np.uint8)

    def _with_ulcer(self, image: Floats, ulcer: Ulcer, texture: Any) -> Floats:
        """A pale bed of fibrin with a ragged edge, inside a red rim."""
        cos, sin = float(np.cos(ulcer.angle)), float(np.sin(ulcer.angle))
        dx, dy = self._x - ulcer.x, self._y - ulcer.y
        reach = np.hypot((dx * cos + dy * sin) / ulcer.stretch, (dy * cos - dx * sin) * ulcer.stretch)
        reach = reach / (ulcer.area / np.pi) ** 0.5 + texture
        rim, bed = (((edge - reach) * sharpness).clip(0, 1)[..., None] for edge, sharpness in ((1.5, 2), (1.08, 6)))
        image = image + 0.6 * rim * (np.array([180, 58, 52], np.float32) - image)
        return np.asarray(image + 0.9 * bed * (np.array([228, 214, 178], np.float32) - image))

    def write_video(self, path: Path, fps: int = 2) -> None:
        write_video(path, self, fps)


def write_video(path: Path, images: Iterable[Image], fps: int = 2) -> None:
    """The file says that it is synthetic, and so does every run that reads it."""
    import av

    with av.open(str(path), "w") as container:
        container.metadata["comment"] = "synthetic"
        stream: Any = container.add_stream("libx264", rate=Fraction(fps), options={"crf": "12", "preset": "veryfast"})
        for number, image in enumerate(images):
            if number == 0:
                stream.height, stream.width = image.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        container.mux(stream.encode())


def _noise(random: np.random.Generator, side: int, cells: int) -> Floats:
    """Smooth noise that tiles."""
    tiled = np.tile(random.standard_normal((cells, cells), np.float32), (3, 3))
    return np.asarray(cv2.resize(tiled, (3 * side, 3 * side), interpolation=cv2.INTER_CUBIC)[side:-side, side:-side])


def _travel(random: np.random.Generator, frames: int) -> list[Shot]:
    shots: list[Shot] = []
    pan, lumen, radius, gain, resting = np.zeros(2), np.zeros(2), 0.17, 1.0, True
    while len(shots) < frames:
        resting = not resting
        velocity = random.normal(0, 0.04, 2)
        bubbles = random.uniform((-0.35, -0.35, 0.02), (0.35, 0.35, 0.06), (random.choice([0, 0, 2, 5]), 3))
        for _ in range(random.integers(30, 80) if resting else random.integers(10, 35)):
            if resting:
                pan = pan + random.normal(0, 0.0004, 2)
            else:
                pan, bubbles = pan + velocity + random.normal(0, 0.01, 2), bubbles + np.append(velocity / 4, 0)
                lumen = 0.85 * lumen + random.normal(0, 0.05, 2)
                radius = float(np.clip(0.17 + 0.8 * (radius - 0.17) + random.normal(0, 0.02), 0.08, 0.27))
                gain = 1 + 0.6 * (gain - 1) + random.normal(0, 0.035)
            shots.append(Shot(pan.tolist(), lumen.tolist(), radius, gain, resting, bubbles.tolist()))
    return shots[:frames]


def _add_breathing(random: np.random.Generator, shots: list[Shot]) -> None:
    """A slight, steady squeeze of the lumen. Standardised within a window, each breath has a contraction's shape."""
    phases = np.cumsum(2 * np.pi / random.uniform(8, 10, len(shots)))
    for shot, phase in zip(shots, phases.tolist(), strict=True):
        squeeze = _BREATH * ((1 + np.cos(phase)) / 2) ** 1.5
        shot.lumen_radius *= 1 - float(squeeze)


def _add_contractions(random: np.random.Generator, shots: list[Shot], every: int) -> None:
    """Contractions, and as many events that look like one. None overlaps another."""
    slots = np.arange(_CONTRACTION_SPACING // 2, len(shots) - _CONTRACTION_SPACING // 2, _CONTRACTION_SPACING)
    count = min(len(shots) // every if every else 0, len(slots) // 2)
    for number, centre in enumerate(random.permutation(slots)[: 2 * count]):
        kind = "contraction" if number < count else random.choice(["turn", "haze", "flicker"])
        strength, width, angle = random.uniform((0.5, 1.0, 0), (1, 2.6, 2 * np.pi)).tolist()
        for index in range(centre - 6, centre + 7):
            shot, pulse = shots[index], strength * float(np.exp(-0.5 * ((index - centre) / width) ** 2))
            if kind == "contraction":
                shot.closure, shot.contraction = pulse, bool(index == centre)
            elif kind == "turn":
                shot.lumen = (shot.lumen + 0.6 * pulse * np.array([np.cos(angle), np.sin(angle)])).tolist()
            elif kind == "haze":
                shot.haze = 0.7 * pulse
            else:
                shot.gain *= 1 + 0.15 * pulse


def _add_ulcers(random: np.random.Generator, shots: list[Shot], every: int, first_size: int) -> None:
    """One in each stretch of `every` frames, the four sizes in turn, always inside the mask."""
    for number in range(len(shots) // every if every else 0):
        length = int(random.integers(3, min(9, every // 2 + 1)))
        start = number * every + int(random.integers(1, every - length))
        area = random.uniform(*ULCER_AREAS[(first_size + number) % 4])
        stretch, angle, bearing, distance = random.uniform((1, 0, 0, 0.1), (1.25, np.pi, 2 * np.pi, 0.24)).tolist()
        for shot in shots[start : start + length]:
            bearing += 0 if shot.resting else 0.25
            x, y = distance * float(np.cos(bearing)), distance * float(np.sin(bearing))
            shot.ulcer = Ulcer(x, y, area, stretch, angle)


def labelled_frames(seed: int, cases: int, per_case: int, size: int) -> Iterator[tuple[Image, int, float]]:
    """Frames of several synthetic cases, every other one with an ulcer: the picture, its case, and the ulcer's area."""
    for case in range(cases):
        study = SyntheticStudy(seed * 1000 + case, 24 * per_case, size=size, ulcer_every=24)
        random = np.random.default_rng([seed, case])
        for number, lesion in enumerate(study.lesions[:per_case]):
            index = int(random.choice(lesion))
            shot = study.shots[index] if number % 2 ^ number // 4 % 2 else replace(study.shots[index], ulcer=None)
            yield study.render(shot, index), case, shot.ulcer.area if shot.ulcer else 0.0


def write_labelled_set(folder: Path, seed: int, cases: int, per_case: int, size: int) -> Path:
    """Write `labelled_frames` as JPEG files, and return the path of their label file."""
    (folder / "frames").mkdir(parents=True)
    rows = []
    for number, (image, case, area) in enumerate(labelled_frames(seed, cases, per_case, size)):
        (folder / (name := f"frames/{number:05}.jpg")).write_bytes(encode_jpeg(image, 95))
        shown = {"label": "ulcer", "area": f"{area:.4f}"} if area else {"label": "normal"}
        rows.append({"file": name, "case": f"synthetic-{seed}-{case}", **shown})
    (folder / "labels.csv").write_bytes(csv_bytes(["file", "label", "case", "area"], rows))
    return folder / "labels.csv"


def write_recordings(folder: Path, studies: Iterable[SyntheticStudy]) -> list[Path]:
    """Write each study as a video, beside `ulcers.csv` and `contractions.csv`, which label their frames."""
    videos = []
    with (folder / "ulcers.csv").open("w") as ulcers, (folder / "contractions.csv").open("w") as contractions:
        for file in (ulcers, contractions):
            file.write("recording,frame\n")
        for study in studies:
            videos.append(folder / f"synthetic-{study.seed:02}.mp4")
            study.write_video(videos[-1])
            ulcers.writelines(f"{videos[-1].name},{index}\n" for lesion in study.lesions for index in lesion)
            contractions.writelines(f"{videos[-1].name},{index}\n" for index in study.contractions)
    return videos
