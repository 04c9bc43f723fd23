"""`train`: from labelled frames to a checkpoint that records how it is to be used."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ..edge import HanetError, Progress
from ..edge.bundle.model import Baseline, Classes, Network, Preprocessing
from ..edge.core.errors import listing
from ..edge.core.files import make_folder, sha256_text, write_atomically
from ..edge.rendering.pages import new_plot, plot_png
from ..evaluation.labels import LabelledSet, Sample
from ..evaluation.verification import refuse_overlap
from ..export.architectures import architecture, check_size
from ..export.options import name_classes
from .fitting import Fitter
from .frames import TrainingSet
from .learner import compute_type
from .settings import Settings
from .splits import hold_out
from .start import Start, read_start

_CURVES = {"loss": "training loss", "training_auc": "AUC on the augmented training frames", "auc": "validation AUC"}


def pick_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise HanetError(f"--device is {name!r}: choose from auto, cpu, cuda, cuda:1 and so on")
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise HanetError(f"--device is {name}, and PyTorch finds {torch.cuda.device_count()} GPUs")
    return device


def is_synthetic(samples: Sequence[Sample]) -> bool:
    return any((sample.case or "").startswith("synthetic-") for sample in samples)


def choose_classes(settings: Settings, start: Start) -> Classes:
    """Those that are named, or else the starting model's, or else normal and ulcer."""
    names, flag = settings.view.classes, settings.view.flag
    if not names and start.classes and not start.classes.multi_label and {*(flag or ())} <= {*start.classes.names}:
        names, flag = start.classes.names, flag or start.classes.flagged
    names = names or ["normal", *(flag or ["ulcer"])]
    if len(names) < 2:
        raise HanetError(f"--classes names {names[0]} alone: name the class of the other frames too, such as normal")
    return name_classes(len(names), names, flag, False, None)


def choose_view(settings: Settings, usual: Preprocessing | None, data: LabelledSet) -> Preprocessing:
    """`usual` is the starting model's. With none, the mask is measured from the frames."""
    view = settings.view
    if usual is None:
        size = view.size if view.size is not None else 224 if settings.quick else 480
        view = replace(view, size=size, mask_diameter="auto" if view.mask_diameter is None else view.mask_diameter)
    return view.applied_to(usual or Preprocessing(), data.some_pictures())


def choose_fitter(arch: str | None, settings: Settings, data: LabelledSet, device: str, progress: Progress) -> Fitter:
    """With no `arch`, its network is the starting model's, or the HAnet on its ResNet."""
    network, where = architecture(arch or ("hanet18" if settings.quick else "hanet34")), pick_device(device)
    start = read_start(settings.weights, network, progress)
    # The paper's recipes make a HAnet from a checkpoint's ResNet, by their own defaults.
    own = start.recorded if settings.quick or Path(settings.weights or "none").is_dir() else None
    if not arch and own:
        network = architecture(own.network.name)
    elif not arch and (backbone := start.backbone):
        network = architecture(f"hanet{backbone.depth}") if isinstance(backbone, Network) else backbone
    if isinstance(network, Baseline) and settings.freeze:
        raise HanetError(f"--freeze names a ResNet's stages, which {network.name} does not have")
    view = choose_view(settings, own.preprocessing if own else None, data)
    if isinstance(network, Baseline) and network.arch == "inception_resnet_v2" and not own:
        view = view.model_copy(update={"mean": (0.5,) * 3, "std": (0.5,) * 3})
    check_size(network, view.size)
    return Fitter(start, network, view, choose_classes(settings, start), settings, where, progress)


def labels_of(sets: Sequence[TrainingSet]) -> Iterator[str]:
    for each in sets:
        for digest, targets, sample in zip(each.frames.hashes, each.targets.tolist(), each.frames.samples, strict=True):
            yield f"{digest}{targets}{sample.case_hash}"


def open_work(work: Path, settings: Settings, labels: Iterable[str], resume: bool, **more: object) -> None:
    """Start a folder for a run's progress or, with `resume`, check that it belongs to this very run."""
    run = json.loads(json.dumps(asdict(settings) | more | {"frames": sha256_text(*labels)}))
    if not (work / "run.json").exists():
        make_folder(work)
        write_atomically(work / "run.json", json.dumps(run).encode())
    elif not resume:
        raise HanetError(f"{work} holds an unfinished run: give --resume to go on with it, or delete it")
    elif changed := [
        name for name, value in json.loads((work / "run.json").read_text()).items() if run.get(name) != value
    ]:
        raise HanetError(f"--resume cannot go on with {work}: the run's {', '.join(changed)} would change")


def _learning_curves(history: Sequence[dict[str, Any]], synthetic: bool) -> bytes:
    axes = new_plot(history[-1]["stage"] + (", on synthetic frames" if synthetic else ""), "epoch", "loss and AUC")
    epochs = range(1, len(history) + 1)
    for name, label in _CURVES.items():
        if history[0][name] is not None:
            axes.plot(epochs, [row[name] for row in history], ".-", label=label)
    axes.axvline(max(n for n, row in enumerate(history, 1) if row["kept"]), color="0.5", linestyle=":", label="kept")
    axes.set_ylim(bottom=0)
    axes.locator_params("x", integer=True)
    return plot_png(axes)


def train(fitter: Fitter, data: LabelledSet, val: LabelledSet | None, out: Path, *, resume: bool) -> dict[str, Any]:
    settings, classes, view = fitter.settings, fitter.classes, fitter.view
    sets = [TrainingSet.read(each, classes, view, fitter.progress) for each in (data, val) if each]
    fitted, watched = sets[0], sets[1] if val else None
    if watched:
        refuse_overlap(watched.frames, fitted.frames.used, "train", "--val")
    elif not settings.quick:
        advice = "give --val DATA to choose the epoch on"
        fitted, watched = map(fitted.only, hold_out(fitted.samples, settings.seed, advice))
    fitted.require_every_class()
    work, plot = out.with_name(f"{out.name}.progress"), out.with_name(f"{out.name}.png")
    open_work(work, settings, labels_of(sets), resume, arch=[fitter.network.name], weights=[fitter.start.sha256])
    precision = str(compute_type(settings, fitter.device)).removeprefix("torch.")
    counts = listing([f"{count} {name}" for name, count in fitted.counts.items()], 20)
    fitter.progress.note(
        f"{fitter.network.name} at {view.size} pixels, on {fitter.device} in {precision}. "
        f"It learns from {counts} frames, and will flag {listing(classes.flagged, 20)}."
    )
    weights, history = fitter.fit(fitted, watched, work)
    synthetic = is_synthetic(fitted.samples) or fitter.start.synthetic
    write_atomically(plot, _learning_curves(history, synthetic))
    content = fitter.start.checkpoint(
        fitter.recorded, weights, sets[0].frames.used, sets[-1].frames.used, synthetic=synthetic
    )
    write_atomically(out, content, public=True)
    shutil.rmtree(work)
    return {
        "checkpoint": str(out),
        "plot": str(plot),
        "model": fitter.network.name,
        "synthetic": synthetic,
        "device": str(fitter.device),
        "precision": precision,
        "frames": {"train": len(fitted), "validation": len(watched or ())},
        **fitter.recorded.model_dump(),
        "epochs": history,
    }
