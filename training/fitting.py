"""Running a recipe. Its state is saved after every epoch, and a resumed run computes what an unbroken one does."""

import itertools
import math
import re
import time
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from ..edge import CheckFailedError, Progress
from ..edge.bundle.manifest import Baseline, Classes, Network, Preprocessing, Used
from ..edge.core.files import make_folder, staged_file
from ..edge.imaging.frames import Floats
from ..evaluation.gate import judge
from ..evaluation.metrics import Flags
from ..export.checkpoint import backbone_of
from ..export.recorded import KEY, TRAINED_KEY, VALIDATED_KEY, Recorded
from .frames import TrainingSet, batch_count
from .learner import Learner
from .settings import Settings, Stage
from .start import Start, started

STATISTICS_BATCHES = 100


def measure(truth: Flags, log_odds: Floats) -> dict[str, float]:
    """The paper's metrics at the threshold 0.5."""
    return judge(truth, log_odds, 0.5).metrics(np.ones(len(truth)))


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

    def epoch(self, learner: Learner, stage: Stage, epoch: int, examples: TrainingSet) -> dict[str, Any]:
        seed, batch = (self.settings.seed, zlib.crc32(stage.name.encode()), epoch), self.settings.batch
        torch.manual_seed(int(np.random.default_rng(seed).integers(1 << 62)))
        steps, loaded = batch_count(len(examples), batch), examples.batches(batch, self.device, shuffle=True)
        label, seen = f"{stage.name}: epoch {epoch + 1} of {stage.epochs}", []
        learner.begin_epoch(epoch, steps)
        for pixels, targets in self.progress.track(loaded, label, steps):
            loss, log_odds = learner.step(pixels, targets)
            seen.append((loss[None], log_odds, targets))
        losses, scored, shares = (torch.cat(part).cpu().numpy() for part in zip(*seen, strict=True))
        if not np.isfinite(losses).all():
            raise CheckFailedError(f"training diverged in epoch {epoch + 1} of {stage.name}: lower --learning-rate")
        truth = shares[:, np.isin(self.classes.names, self.classes.flagged)].any(1)
        return {"loss": float(losses.mean()), "training_auc": measure(np.asarray(truth), scored)["auc"]}

    def kept(self, history: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """A few validation cases choose badly, so the quick recipe, whose rate ends at zero, keeps its last epoch."""
        return history[-1] if self.settings.quick else best_epoch(history)

    def fit(
        self, train: TrainingSet, val: TrainingSet | None, work: Path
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
        self, stage: Stage, weights: Mapping[str, Tensor], train: TrainingSet, val: TrainingSet | None, saved: Path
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
            if self.settings.quick and not left:
                plain = (pixels for pixels, _ in train.batches(self.settings.batch, self.device, shuffle=True))
                learner.recompute_statistics(itertools.islice(plain, STATISTICS_BATCHES))
            found = measure(val.truth, self.log_odds(learner, val)) if val else {}
            row |= {"accuracy": found.get("accuracy"), "auc": found.get("auc")}
            history.append(row)
            state = {"history": history, "best": learner.weights() if self.kept(history) is row else state["best"]}
            with staged_file(saved) as staged:
                torch.save(state | (learner.state() if left else {}), staged)
            self.progress.note(epoch_summary(row, left * (time.perf_counter() - start)))
        return state["best"], history

    def checkpoint(self, weights: dict[str, Tensor], learnt: Used, watched: Used, synthetic: bool) -> bytes:
        """It records how it is to be used, and the frames that shaped it or its starting weights."""
        learnt |= self.start.trained - self.start.validated
        trained = learnt | watched | self.start.trained
        records = {KEY: self.recorded, TRAINED_KEY: trained, VALIDATED_KEY: trained - learnt}
        metadata = {key: record.model_dump_json() for key, record in records.items()}
        return save(weights, metadata | ({"synthetic": "true"} if synthetic else {}))


def best_epoch(history: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return max(history, key=lambda row: (row["accuracy"], row["auc"]))
