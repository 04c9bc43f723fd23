"""One stage of a recipe. Its state is saved after every epoch, and a resumed run computes what an unbroken one does."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..edge import CheckFailedError, Progress
from ..edge.bundle.manifest import Preprocessing
from ..edge.core.files import staged_file
from ..edge.imaging.frames import Floats
from ..evaluation.gate import judge
from ..evaluation.labels import Sample
from ..export.network import FrameModel, Net
from .frames import batch_count, batches
from .settings import MOMENTUM, ULCER_WEIGHT, Settings, Stage
from .start import started


def weighted_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """-(w y log p + (1 - y) log(1 - p)) / (w + 1), averaged over the batch."""
    weights = (1 + (ULCER_WEIGHT - 1) * labels) / (ULCER_WEIGHT + 1)
    return (weights * nn.functional.cross_entropy(logits, labels, reduction="none")).mean()


def _copied(net: Net) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in net.state_dict().items()}


@dataclass(frozen=True)
class Fitter:
    settings: Settings
    preprocessing: Preprocessing
    device: torch.device
    progress: Progress

    def _model(self, net: Net) -> FrameModel:
        model = FrameModel(net, self.preprocessing).to(self.device)
        for weight in (parameter for parameter in net.parameters() if parameter.ndim == 4):
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        return model

    def _margins(self, model: FrameModel, samples: Sequence[Sample]) -> Floats:
        model.eval()
        with torch.no_grad():
            loaded = batches(samples, self.preprocessing.size, self.settings.batch, self.device)
            logits = torch.cat([model.net(model.normalise(frames)).cpu() for frames, _ in loaded]).double().numpy()
        return np.asarray(logits[:, 1] - logits[:, 0])

    def measure(self, net: Net, samples: Sequence[Sample]) -> dict[str, float]:
        """The paper's metrics at the threshold 0.5."""
        return self._measure(self._model(net), samples)

    def _measure(self, model: FrameModel, samples: Sequence[Sample]) -> dict[str, float]:
        truth = np.array([sample.kind == "ulcer" for sample in samples])
        return judge(truth, self._margins(model, samples), 0.5).metrics(np.ones(len(samples)))

    def _optimiser(self, net: Net, stage: Stage) -> torch.optim.Optimizer:
        frozen = ("conv1.", "bn1.", *(f"layer{number}." for number in range(1, self.settings.freeze + 1)))
        for name, parameter in net.named_parameters():
            is_linear = name.startswith(f"{net.linear_name}.")
            parameter.requires_grad_(
                is_linear or not (stage.linear_only or (self.settings.freeze and name.startswith(frozen)))
            )
        free = [parameter for parameter in net.parameters() if parameter.requires_grad]
        if self.settings.optimiser == "adamw":
            return torch.optim.AdamW(free, stage.learning_rate, fused=True)
        return torch.optim.SGD(free, stage.learning_rate, momentum=MOMENTUM)

    def _epoch(
        self, model: FrameModel, optimiser: torch.optim.Optimizer, stage: Stage, epoch: int, samples: Sequence[Sample]
    ) -> float:
        seed, batch = (self.settings.seed, zlib.crc32(stage.name.encode()), epoch), self.settings.batch
        torch.manual_seed(int(np.random.default_rng(seed).integers(1 << 62)))
        for group in optimiser.param_groups:
            group["lr"] = stage.learning_rate / (10 if stage.drops_halfway and 2 * epoch >= stage.epochs else 1)
        model.train(not stage.linear_only)  # Frozen layers keep their statistics too.
        total, steps = torch.zeros((), device=self.device), batch_count(len(samples), batch)
        loaded = batches(samples, self.preprocessing.size, batch, self.device, seed)
        for frames, labels in self.progress.track(loaded, f"{stage.name}: epoch {epoch + 1} of {stage.epochs}", steps):
            loss = weighted_loss(model.net(model.normalise(frames)), labels)
            optimiser.zero_grad()
            torch.autograd.backward(loss)
            optimiser.step()
            total += loss.detach()
        if not math.isfinite(total):
            raise CheckFailedError(f"training diverged in epoch {epoch + 1} of {stage.name}: lower --learning-rate")
        return float(total) / steps

    def fit(
        self, stage: Stage, weights: Mapping[str, Tensor], train: Sequence[Sample], val: Sequence[Sample], saved: Path
    ) -> tuple[dict[str, Tensor], list[dict[str, Any]]]:
        """The weights of the epoch with the best validation accuracy, and every epoch's figures."""
        state: dict[str, Any] = torch.load(saved, "cpu", weights_only=True) if saved.exists() else {"history": []}
        history = state["history"]
        if len(history) == stage.epochs:
            return state["best"], history
        torch.manual_seed(self.settings.seed)
        model = self._model(started(stage.network, weights))
        optimiser = self._optimiser(model.net, stage)
        if history:
            model.net.load_state_dict(state["weights"])
            optimiser.load_state_dict(state["optimiser"])
        for epoch in range(len(history), stage.epochs):
            loss = self._epoch(model, optimiser, stage, epoch, train)
            found = self._measure(model, val)
            row = {
                "stage": stage.name,
                "epoch": epoch + 1,
                "loss": loss,
                "accuracy": found["accuracy"],
                "auc": found["auc"],
            }
            self.progress.note(
                f"  loss {loss:.4f}; validation accuracy {found['accuracy']:.4f}, AUC {found['auc']:.4f}"
            )
            history.append(row)
            best = _copied(model.net) if best_epoch(history) is row else state["best"]
            state = {"history": history, "best": best}
            unfinished = {"weights": _copied(model.net), "optimiser": optimiser.state_dict()}
            with staged_file(saved) as staged:
                torch.save(state | (unfinished if epoch + 1 < stage.epochs else {}), staged)
        return state["best"], history


def best_epoch(history: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return max(history, key=lambda row: (row["accuracy"], row["auc"]))
