"""Stand-ins for what no public set has: labelled recordings assembled from real frames, and spoilt frames."""

import csv
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hanet.edge import Bundle, FrameScorer, Source, choose_engine
from hanet.edge.core.files import staged_folder
from hanet.edge.core.lazy import cv2
from hanet.edge.imaging.frames import Image
from hanet.edge.pipeline.familiarity import Familiarity
from hanet.evaluation.labels import Sample, read_labels
from hanet.evaluation.tables import key, read_table


def _run_lengths(metadata: Path) -> list[int]:
    table = read_table(metadata, ["videoid"])
    video, frame, label = (table.column([name], name) for name in ("videoid", "framenumber", "findingclass"))
    frames = sorted({(row[video], int(row[frame])) for row in table.rows if key(row[label]) == "ulcer"})
    runs = itertools.groupby(enumerate(frames), lambda entry: (entry[1][0], entry[1][1] - entry[0]))
    return [len(list(run)) for _, run in runs]


def assemble(
    data: Path, metadata: Path, out: Path, recordings: int = 4, gap: int = 20, seed: int = 0
) -> dict[str, Any]:
    """Folders of links to a set's frames, in ulcer runs as long as Kvasir-Capsule's, with normal frames between.

    Frames recur, and neighbours are unrelated views, so their errors are more independent than a real video's.
    """
    random, samples = np.random.default_rng(seed), read_labels(data).judged()

    def drawn(own: Sequence[Sample]) -> Iterator[Sample]:
        while True:
            yield from (own[place] for place in random.permutation(len(own)))

    ulcers, normals = (drawn([sample for sample in samples if sample.kind == kind]) for kind in ("lesion", "normal"))
    lengths, total = random.permutation(_run_lengths(metadata)), 0
    with staged_folder(out) as folder, (folder / "assembled.csv").open("w", newline="") as file:
        (table := csv.writer(file)).writerow(["recording", "first frame", "last frame", "label"])
        for number in range(recordings):
            (recording := folder / f"assembled-{seed}-{number}").mkdir()
            frames = list(itertools.islice(normals, gap))
            for length in lengths[number::recordings].tolist():
                table.writerow([recording.name, len(frames), len(frames) + length - 1, "ulcer"])
                frames += [*itertools.islice(ulcers, length), *itertools.islice(normals, gap)]
            for index, sample in enumerate(frames):
                (recording / f"{index:06}{Path(sample.name).suffix}").symlink_to(str(sample.path))
            total += len(frames)
    return {"assembled": True, "lesions": len(lengths), "under_3_frames": int((lengths < 3).sum()), "frames": total}


def unfamiliar(bundle: Path, data: Path, clips: list[Path]) -> dict[str, Any]:
    """The shares called unfamiliar, of a set as it is and when spoilt, and of each clip; and the check's time."""
    random, opened, samples = np.random.default_rng(0), Bundle(bundle), read_labels(data).judged()
    changes: dict[str, Callable[[Image], Any]] = {
        "as it is": lambda image: image,
        "grey": lambda image: cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB),
        "red and blue swapped": lambda image: image[..., ::-1].copy(),
        "noise of 10 levels": lambda image: random.normal(image, 10).clip(0, 255).astype(np.uint8),
        "blurred by 3 pixels": lambda image: cv2.GaussianBlur(image, (0, 0), 3),
    }
    with FrameScorer(opened) as scorer:

        def share(images: Iterator[Any]) -> float:
            return round(statistics.mean(bool(scorer.score(image).unfamiliar) for image in images), 4)

        shares = {name: share(change(sample.read()) for sample in samples) for name, change in changes.items()}
        shares |= {clip.name: share(capture.image for capture in Source(clip).captures()) for clip in clips}
    familiarity, seconds = Familiarity(opened.manifest.known_profiles), []
    with choose_engine(opened).open() as engine:
        for sample in samples[:100]:
            small = opened.manifest.preprocessing.small_copy(
                frame := opened.manifest.preprocessing.prepare(sample.read())
            )
            embeddings, start = engine.infer(frame[None]).embedding, time.perf_counter()
            familiarity.of_picture(small)
            familiarity.of_embedding(None if embeddings is None else embeddings[0])
            seconds.append(time.perf_counter() - start)
    return {"unfamiliar": shares, "ms_a_frame": round(1000 * statistics.median(seconds), 3)}
