"""Running a recipe. Its state is saved after every epoch, and a resumed run computes what an unbroken one does."""

import itertools
import math
import re
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ..edge import CheckFailedError, Progress
from ..edge.bundle.model import Baseline, Classes, Network, Preprocessing
from ..edge.core.files import make_folder, staged_file
from ..edge.imaging.frames import Floats
from ..evaluation.gate import judge
from ..evaluation.metrics import Flags
from ..export.checkpoint import backbone_of
from ..export.recorded import Recorded
from .frames import TrainingSet, batch_count
from .learner import Learner
from .settings import Settings, Stage
from .start import Start, started

STATISTICS_BATCHES = 100
_AVERAGED = 1 / 3
"""The quick recipe ends with the mean of the weights after each of this last share of its epochs."""


def measure(truth: Flags, log_odds: Floats) -> dict[str, float]:
    """The paper's metrics at the threshold 0.5."""
    return judge(truth, log_odds, 0.5).metrics(np.ones(len(truth)))


class ExampleSet(Protocol):
    """What a network learns from: labelled frames, or a teacher's scores."""

    def __len__(self) -> int: ...
    def oversampled(self) -> "ExampleSet": ...
    def batches(self, batch: int, device: torch.device, *, shuffle: bool) -> Iterator[Any]: ...
    def teach(self, learner: Learner, batches: Iterable[Any]) -> dict[str, Any]:
        """Returns the epoch's figures, with its mean `loss`."""

    def typical(self, batch: int, device: torch.device) -> Iterator[Tensor]:
        """Pixels in random order, for BatchNorm's statistics."""


def epoch_summary(row: dict[str, Any], seconds_left: float) -> str:
    text = f"  loss {row['loss']:.4f}"
    if row.get("auc") is not None:
        text += f"; validation accuracy {row['accuracy']:.4f}, AUC {row['auc']:.4f}"
    return f"{text}; about {math.ceil(seconds_left / 60)} min left" if seconds_left else text


class Fitter:
    """One network's recipe, from its starting weights to its checkpoint."""

    def __init__(
        self,
        start: Start,
        network: Network | Baseline,
        view: Preprocessing,
        classes: Classes,
        settings: Settings,
        device: torch.device,
        progress: Progress,
    ) -> None:
        if len(classes.names) == 2:
            network = network.model_copy(update={"ulcer_index": classes.names.index(classes.flagged[0])})
        self.network, self.view, self.classes = start.fitted(network), view, classes
        self.recorded = Recorded(network=self.network, preprocessing=view, classes=classes)
        self.settings, self.device, self.progress = settings, device, progress
        self.start, self.weights = start, start.weights_for(classes)
        has_head = bool(self.weights) and f"{backbone_of(self.weights)[1]}.weight" in self.weights
        self.stages = settings.stages(self.network, has_head)

    def learner(self, stage: Stage, weights: Mapping[str, Tensor]) -> Learner:
        torch.manual_seed(self.settings.seed)
        net = started(stage.network, weights, len(self.classes.names))
        return Learner(net, stage, self.settings, self.view, self.classes, self.device)

    def log_odds(self, learner: Learner, examples: TrainingSet) -> Floats:
        batch = self.settings.batch
        steps, loaded = batch_count(len(examples), batch), examples.batches(batch, self.device)
        return learner.log_odds(pixels for pixels, _ in self.progress.track(loaded, "Scoring held-out frames", steps))

    def epoch(self, learner: Learner, stage: Stage, epoch: int, examples: ExampleSet) -> dict[str, Any]:
        seed, batch = (self.settings.seed, zlib.crc32(stage.name.encode()), epoch), self.settings.batch
        torch.manual_seed(int(np.random.default_rng(seed).integers(1 << 62)))
        steps, loaded = batch_count(len(examples), batch), examples.batches(batch, self.device, shuffle=True)
        learner.begin_epoch(epoch, steps)
        row = examples.teach(
            learner, self.progress.track(loaded, f"{stage.name}: epoch {epoch + 1} of {stage.epochs}", steps)
        )
        if not math.isfinite(row["loss"]):
            raise CheckFailedError(f"training diverged in epoch {epoch + 1} of {stage.name}: lower --learning-rate")
        return row

    def kept(self, history: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """A few validation cases choose badly, so the quick recipe, whose rate ends at zero, keeps its last ones."""
        return history[-1] if self.settings.quick else best_epoch(history)

    def fit(
        self, train: ExampleSet, val: TrainingSet | None, work: Path
    ) -> tuple[dict[str, Tensor], list[dict[str, Any]]]:
        """Run each stage from what the one before has kept. What `work` holds already is not done again."""
        make_folder(work)
        weights, history = self.weights, []
        for stage in self.stages:
            saved = work / f"{re.sub(r'[^a-z0-9]+', '-', stage.name.lower())}.pt"
            with torch.random.fork_rng(devices=[]), torch.backends.cudnn.flags(enabled=True, deterministic=True):
                weights, epochs = self._fit_stage(stage, weights, train, val, saved)
            history += [row | {"kept": row is self.kept(epochs)} for row in epochs]
        return weights, history

    def _fit_stage(
        self, stage: Stage, weights: Mapping[str, Tensor], train: ExampleSet, val: TrainingSet | None, saved: Path
    ) -> tuple[dict[str, Tensor], list[dict[str, Any]]]:
        """The weights of the epoch that is kept, and every epoch's figures."""
        state: dict[str, Any] = torch.load(saved, "cpu", weights_only=True) if saved.exists() else {"history": []}
        history = state["history"]
        if len(history) == stage.epochs:
            return state["best"], history
        learner, train = self.learner(stage, weights), train.oversampled() if self.settings.quick else train
        if history:
            learner.restore(state)
        for epoch in range(len(history), stage.epochs):
            start, left = time.perf_counter(), stage.epochs - epoch - 1
            row = {"stage": stage.name, "epoch": epoch + 1, **self.epoch(learner, stage, epoch, train)}
            if self.settings.quick:
                state["best"] = _averaged(
                    state.get("best"), learner.weights(), math.ceil(stage.epochs * _AVERAGED) - left
                )
            if self.settings.quick and not left:
                learner.net.load_state_dict(state["best"])
                typical = train.typical(self.settings.batch, self.device)
                learner.recompute_statistics(itertools.islice(typical, STATISTICS_BATCHES))
            found = measure(val.truth, self.log_odds(learner, val)) if val else {}
            row |= {"accuracy": found.get("accuracy"), "auc": found.get("auc")}
            history.append(row)
            keeps = not left if self.settings.quick else self.kept(history) is row
            state = {"history": history, "best": learner.weights() if keeps else state["best"]}
            with staged_file(saved) as staged:
                torch.save(state | (learner.state() if left else {}), staged)
            self.progress.note(epoch_summary(row, left * (time.perf_counter() - start)))
        return state["best"], history


def _averaged(mean: Mapping[str, Tensor] | None, weights: dict[str, Tensor], count: int) -> dict[str, Tensor]:
    """`weights` is number `count` of those in the mean."""
    if count <= 1 or mean is None:
        return weights
    return {
        name: mean[name].lerp(each, 1 / count) if each.is_floating_point() else each for name, each in weights.items()
    }


def best_epoch(history: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return max(history, key=lambda row: (row["accuracy"], row["auc"]))
