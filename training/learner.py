"""A network on its device, with what a recipe trains it by: loss, optimiser, schedule and precision."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import OneCycleLR

from ..edge.bundle.model import Classes, Preprocessing
from ..edge.core import machine
from ..edge.imaging.frames import Floats, disc
from ..export.network import Net
from .augmentation import paper_augmentation, quick_augmentation
from .settings import Settings, Stage

ULCER_WEIGHT = 4.0
MOMENTUM = 0.9
WEIGHT_DECAY = 0.05
LABEL_SMOOTHING = 0.05
_WARM_UP = 0.1
_HEAT_MAP_WEIGHT = 0.5


def weighted_loss(logits: Tensor, targets: Tensor, flagged: Tensor) -> Tensor:
    """The paper's -(w y log p + (1 - y) log(1 - p)) / (w + 1), averaged over the batch. Each flagged class gets w."""
    return nn.functional.cross_entropy(logits, targets, (1 + (ULCER_WEIGHT - 1) * flagged) / (ULCER_WEIGHT + 1))


def _smooth_l1(errors: Tensor) -> Tensor:
    return nn.functional.smooth_l1_loss(errors, torch.zeros_like(errors))


def compute_type(settings: Settings, device: torch.device) -> torch.dtype:
    """Without instructions for it, a CPU is slower in BF16 than in FP32."""
    if settings.mixed_precision and device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    return torch.bfloat16 if settings.mixed_precision and machine.has_bf16() else torch.float32


class Learner:
    def __init__(
        self, net: Net, stage: Stage, settings: Settings, view: Preprocessing, classes: Classes, device: torch.device
    ) -> None:
        self.net, self._stage, self._settings, self._device = net.to(device), stage, settings, device
        for weight in (parameter for parameter in net.parameters() if parameter.ndim == 4):
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        mean, std = (torch.tensor(values, device=device).view(3, 1, 1) for values in (view.mean, view.std))
        mask = torch.tensor(disc(view.size, view.size, view.mask_diameter), device=device)
        self._gain, self._offset, self._bgr = mask / std, -mean / std, view.channels == "bgr"
        self._flagged = torch.tensor([name in classes.flagged for name in classes.names], device=device)
        self._multi_label, self._type = classes.multi_label, compute_type(settings, device)
        self._scaler = torch.amp.GradScaler(device.type, enabled=self._type == torch.float16)
        early = ["conv1", "bn1", *(f"layer{number}" for number in range(1, settings.freeze + 1))]
        self._frozen = [net] if stage.linear_only else [net.get_submodule(name) for name in early if settings.freeze]
        for module in self._frozen:
            module.requires_grad_(False)
        net.linear.requires_grad_(True)
        free = [parameter for parameter in net.parameters() if parameter.requires_grad]
        self._cycle: OneCycleLR | None = None
        self._optimiser: torch.optim.Optimizer
        if (settings.optimiser or ("adamw" if settings.quick else "sgd")) == "adamw":
            self._optimiser = torch.optim.AdamW(free, weight_decay=WEIGHT_DECAY if settings.quick else 0.01, fused=True)
        else:
            self._optimiser = torch.optim.SGD(free, momentum=MOMENTUM)

    def _input(self, pixels: Tensor) -> Tensor:
        normalised = torch.addcmul(self._offset, pixels.flip(1) if self._bgr else pixels, self._gain)
        return normalised.contiguous(memory_format=torch.channels_last)

    def _log_odds(self, logits: Tensor) -> Tensor:
        """The logit of the flagged classes together."""
        flagged, others = (logits.masked_fill(side, -math.inf) for side in (~self._flagged, self._flagged))
        return flagged.logsumexp(1) - others.logsumexp(1)

    def _train_mode(self) -> None:
        self.net.train()
        for module in self._frozen:
            module.eval()  # Frozen layers keep their statistics too.

    def begin_epoch(self, epoch: int, steps: int) -> None:
        """The schedule follows from these two alone, so a resumed run needs no state of it."""
        peak, total = self._stage.learning_rate, steps * self._stage.epochs
        if not self._settings.quick:
            dropped = self._stage.drops_halfway and 2 * epoch >= self._stage.epochs
            self._optimiser.param_groups[0]["lr"] = 0.1 * peak if dropped else peak
            return
        # With one more step in its count, the peak comes after the warm-up's steps, and zero after the last.
        rise = (_WARM_UP * total + 1) / (total + 1)
        cycle = partial(OneCycleLR, self._optimiser, peak, total + 1, pct_start=rise, final_div_factor=math.inf)
        cycle()  # Only from the start does it write its bounds into the optimiser.
        self._cycle = cycle(last_epoch=epoch * steps - 1)

    def _maps(self, pixels: Tensor) -> list[Tensor]:
        self._train_mode()
        with torch.autocast(self._device.type, self._type, enabled=self._type != torch.float32):
            return self.net.fused_maps(self._input(pixels))

    def _descend(self, loss: Tensor) -> Tensor:
        self._optimiser.zero_grad()
        torch.autograd.backward(self._scaler.scale(loss))
        self._scaler.step(self._optimiser)
        self._scaler.update()
        if self._cycle:
            self._cycle.step()
        return loss.detach()

    def step(self, pixels: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Learn from a batch. Returns its loss and its frames' log odds."""
        quick = self._settings.quick
        logits = self.net.classify(self._maps((quick_augmentation if quick else paper_augmentation)(pixels)))
        if quick:
            loss = nn.functional.cross_entropy(logits, targets, label_smoothing=LABEL_SMOOTHING)
        else:
            loss = weighted_loss(logits, targets, self._flagged)
        return self._descend(loss), self._log_odds(logits.detach())

    def _heat_map_error(self, maps: list[Tensor], wanted: Tensor) -> Tensor:
        """On a coarse grid, and without its mean, which is the logit difference."""
        evidence = (2 * self._flagged.float() - 1) @ self.net.linear.weight
        parts = torch.split(evidence, [fused.shape[1] for fused in maps])
        own = (torch.einsum("nchw,c->nhw", fused.float(), part) for fused, part in zip(maps, parts, strict=True))
        side = min(wanted.shape[-1], 2 * min(fused.shape[-1] for fused in maps))
        errors = torch.stack([nn.functional.adaptive_avg_pool2d(each, side) for each in (*own, -wanted)]).sum(0)
        return errors - errors.mean((1, 2), keepdim=True)

    def imitate(self, pixels: Tensor, wanted: Tensor, heat_maps: Tensor) -> Tensor:
        """Learn a graph's `logits` and `cam` for frames that are augmented already. Returns the logits' loss."""
        logits = self.net.classify(maps := self._maps(pixels))
        if wanted.shape[1] == 2:
            errors = self._log_odds(logits) - (wanted[:, 1] - wanted[:, 0])
        else:
            errors = logits - wanted[:, 2:]
            errors = errors if self._multi_label else errors - errors.mean(1, keepdim=True)
        loss = total = _smooth_l1(errors)
        if wanted.shape[1] == 2 and heat_maps.shape[-1] > 1:
            total = loss + _HEAT_MAP_WEIGHT * _smooth_l1(self._heat_map_error(maps, heat_maps))
        self._descend(total)
        return loss.detach()

    @torch.no_grad()
    def recompute_statistics(self, batches: Iterable[Tensor]) -> None:
        """BatchNorm's running statistics are those of the last few batches. Take them from all of these."""
        self._train_mode()
        norms = [module for module in self.net.modules() if isinstance(module, nn.BatchNorm2d) and module.training]
        for number, pixels in enumerate(batches if norms else (), 1):
            for norm in norms:
                norm.momentum = 1 / number
            self.net(self._input(pixels))

    @torch.no_grad()
    def log_odds(self, batches: Iterable[Tensor]) -> Floats:
        """In FP32, as the exported graph will give them."""
        self.net.eval()
        return np.asarray(torch.cat([self._log_odds(self.net(self._input(each))) for each in batches]).cpu().double())

    def weights(self) -> dict[str, Tensor]:
        return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in self.net.state_dict().items()}

    def state(self) -> dict[str, Any]:
        return {
            "weights": self.weights(),
            "optimiser": self._optimiser.state_dict(),
            "scaler": self._scaler.state_dict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.net.load_state_dict(state["weights"])
        self._optimiser.load_state_dict(state["optimiser"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
