"""The quick recipe's rate against a bare PyTorch loop's."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from hanet.edge.core.machine import keep_freed_memory
from hanet.edge.core.progress import SILENT
from hanet.evaluation.labels import read_labels
from hanet.export import ExportOptions


def training(data: Path, size: int = 224, steps: int = 8, rounds: int = 4, device: str = "auto") -> dict[str, Any]:
    """They take turns of `steps`. The bare loop has the same network, precision and optimiser, and one ready batch."""
    import torch  # Here, or it would count in the memory that other scripts measure.

    from hanet.export.network import new_network
    from hanet.training.frames import TrainingSet
    from hanet.training.learner import compute_type
    from hanet.training.settings import Settings
    from hanet.training.trainer import choose_fitter

    keep_freed_memory(2000)
    labelled, settings = read_labels(data), Settings("quick", "none", ExportOptions(size=size))
    fitter = choose_fitter(None, settings, labelled, device, SILENT)
    (stage,) = fitter.stages
    examples = TrainingSet.read(labelled, fitter.classes, fitter.view, SILENT)
    examples = replace(examples, places=examples.places[torch.randint(len(examples), (steps * settings.batch,))])
    learner, where, kind = fitter.learner(stage, {}), fitter.device, compute_type(settings, fitter.device)
    net = new_network(fitter.network).to(where, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(net.parameters(), fused=True)
    pixels, targets = next(examples.batches(settings.batch, where))

    def bare() -> None:
        for _ in range(steps):
            with torch.autocast(where.type, kind, enabled=kind != torch.float32):
                loss = torch.nn.functional.cross_entropy(net(pixels), targets)
            optimiser.zero_grad()
            torch.autograd.backward(loss)
            optimiser.step()
        loss.item()

    loops = {"ours": lambda: fitter.epoch(learner, stage, 0, examples), "bare": bare}
    seconds = dict.fromkeys(loops, 0.0)
    for number in range(rounds + 1):
        for name, loop in loops.items():
            start = time.perf_counter()
            loop()
            seconds[name] += time.perf_counter() - start if number else 0
    rates = {f"{name}_frames_per_s": round(rounds * len(examples) / taken, 1) for name, taken in seconds.items()}
    return {"precision": str(kind), **rates, "share": round(seconds["bare"] / seconds["ours"], 3)}
