"""`train`: from labelled frames to a checkpoint that records how it is to be used."""

import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from ..edge import HanetError, Progress
from ..edge.bundle.manifest import Baseline, Network
from ..edge.core.files import sha256_text, write_atomically
from ..evaluation.labels import LabelledSet, Sample
from ..evaluation.scoring import Frames
from ..evaluation.verification import refuse_overlap
from ..export.architectures import architecture, check_size
from ..export.recorded import KEY, TRAINED_KEY, Recorded
from .fitting import Fitter, best_epoch
from .settings import Settings
from .splits import hold_out
from .start import read_start

DEFAULT_ARCH = "hanet34"


def pick_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise HanetError(f"--device is {name!r}: choose from auto, cpu, cuda, cuda:1 and so on")
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise HanetError(f"--device is {name}, and PyTorch finds {torch.cuda.device_count()} GPUs")
    return device


def is_synthetic(samples: Sequence[Sample]) -> bool:
    return any((sample.case or "").startswith("synthetic-") for sample in samples)


class Trainer:
    """One network's recipe. With no `arch`, it is the HAnet on the ResNet that the starting weights hold."""

    def __init__(self, arch: str | None, settings: Settings, device: str, progress: Progress) -> None:
        network, where = architecture(arch or DEFAULT_ARCH), pick_device(device)
        self.start = read_start(settings.weights, network, progress)
        if not arch and (backbone := self.start.backbone):
            network = architecture(f"hanet{backbone.depth}") if isinstance(backbone, Network) else backbone
        if isinstance(network, Baseline) and settings.freeze:
            raise HanetError(f"--freeze names a ResNet's stages, which {network.name} does not have")
        is_inception = isinstance(network, Baseline) and network.arch == "inception_resnet_v2"
        view = replace(settings.view, mean=(0.5,) * 3, std=(0.5,) * 3) if is_inception else settings.view
        self.network, self.fitter = self.start.fitted(network), Fitter(settings, view.preprocessing(), where, progress)
        check_size(self.network, self.fitter.preprocessing.size)

    def fit(
        self, train: Sequence[Sample], val: Sequence[Sample], work: Path
    ) -> tuple[dict[str, Tensor], list[dict[str, Any]]]:
        """Run each stage from the best epoch of the one before. What `work` holds already is not done again."""
        work.mkdir(parents=True, exist_ok=True)
        weights, history = dict(self.start.weights), []
        for stage in self.fitter.settings.stages(self.network, self.start.fine_tuned):
            saved = work / f"{re.sub(r'[^a-z0-9]+', '-', stage.name.lower())}.pt"
            with torch.random.fork_rng(devices=[]), torch.backends.cudnn.flags(enabled=True, deterministic=True):
                weights, epochs = self.fitter.fit(stage, weights, train, val, saved)
            history += [row | {"kept": row is best_epoch(epochs)} for row in epochs]
        return weights, history


def open_work(work: Path, trainers: Sequence[Trainer], sets: Sequence[Frames], resume: bool, **more: object) -> None:
    """Start a folder for a run's progress or, with `resume`, check that it belongs to this very run."""
    labels = (
        f"{digest}{s.kind}{s.case_hash}" for each in sets for digest, s in zip(each.hashes, each.samples, strict=True)
    )
    run = asdict(trainers[0].fitter.settings) | more
    run |= {"arch": [t.network.name for t in trainers], "weights": [t.start.sha256 for t in trainers]}
    run = json.loads(json.dumps(run | {"frames": sha256_text(*labels)}))
    if not (work / "run.json").exists():
        work.mkdir(parents=True, exist_ok=True)
        write_atomically(work / "run.json", json.dumps(run).encode())
    elif not resume:
        raise HanetError(f"{work} holds an unfinished run: give --resume to go on with it, or delete it")
    elif changed := [
        name for name, value in json.loads((work / "run.json").read_text()).items() if run.get(name) != value
    ]:
        raise HanetError(f"--resume cannot go on with {work}: the run's {', '.join(changed)} would change")


def train(trainer: Trainer, data: LabelledSet, val: LabelledSet | None, out: Path, *, resume: bool) -> dict[str, Any]:
    fitter = trainer.fitter
    sets = [Frames(each, fitter.preprocessing, fitter.progress, most_bytes=0) for each in (data, val) if each]
    if val:
        refuse_overlap(sets[1], sets[0].used, "train", "--val")
        fitted, chosen_on = sets[0].samples, sets[1].samples
    else:
        fitted, chosen_on = hold_out(sets[0].samples, fitter.settings.seed, "give --val DATA to choose the epoch on")
    work = out.with_name(f"{out.name}.progress")
    open_work(work, [trainer], sets, resume)
    fitter.progress.note(
        f"{trainer.network.name} on {fitter.device}: {len(fitted)} frames train, {len(chosen_on)} choose the epoch"
    )
    weights, history = trainer.fit(fitted, chosen_on, work)
    recorded = Recorded(network=trainer.network, preprocessing=fitter.preprocessing)
    synthetic = is_synthetic(fitted) or trainer.start.synthetic
    trained = trainer.start.trained | sets[0].used | sets[-1].used
    metadata = {KEY: recorded.model_dump_json(), TRAINED_KEY: trained.model_dump_json()}
    write_atomically(out, save(weights, metadata | ({"synthetic": "true"} if synthetic else {})))
    shutil.rmtree(work)
    return {
        "checkpoint": str(out),
        "model": trainer.network.name,
        "synthetic": synthetic,
        "device": str(fitter.device),
        "frames": {"train": len(fitted), "validation": len(chosen_on)},
        **recorded.model_dump(),
        "epochs": history,
    }
