"""Classifiers from timm, torchvision and transformers, and `torch.export` programs. PyTorch writes their ONNX."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import timm
import torch
import torchvision
from torch import Tensor, nn

from ..edge.core.errors import HanetError, first_line, listing, require
from ..edge.core.files import sha256_file, sha256_text
from ..edge.core.progress import Progress
from ..edge.imaging.frames import Floats
from .checkpoint import load_into, read_weights
from .foreign import ForeignModel
from .simplify import OPSET

_ODD_COUNT = 1237
"""A number of classes that no layer has by chance, which shows where a network keeps its own."""


@contextmanager
def _quiet() -> Iterator[None]:
    """These libraries log their progress, and their own deprecations, as warnings."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def traced(net: Any, name: str, size: int, sha256: str, **recorded: Any) -> ForeignModel:
    """`net` is a module in evaluation mode, or an exported program."""
    module = net if isinstance(net, nn.Module) else net.module()

    def run(planar: Floats) -> Floats:
        try:
            with torch.no_grad():
                output = module(torch.from_numpy(planar))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise HanetError(f"{name} cannot take frames of {size} pixels: {first_line(error)}") from error
        if not isinstance(output, Tensor):
            raise HanetError(f"{name} gives several outputs, as a detector does. It must be a classifier, with one")
        return np.asarray(output)

    def to_onnx() -> onnx.ModelProto:
        example = (torch.zeros(1, 3, size, size),)
        with _quiet():
            try:
                program = torch.onnx.export(net, example, dynamo=True, opset_version=OPSET, verbose=False)
            except torch.onnx.OnnxExporterError as error:
                raise HanetError(
                    f"PyTorch cannot write {name} as ONNX: {first_line(error.__cause__ or error)}"
                ) from error
        assert program is not None
        model: onnx.ModelProto = program.model_proto
        for dim, side in zip(model.graph.input[0].type.tensor_type.shape.dim, example[0].shape, strict=True):
            dim.dim_value = side
        return model

    return ForeignModel(name, size, run, to_onnx, sha256, **recorded)


def _builders(arch: str, size: int | None, extra: Mapping[str, Any]) -> Iterator[tuple[Callable[..., nn.Module], int]]:
    """The networks of that name, each with its usual size. timm and torchvision share some names, but not all keys."""
    if timm.is_model(arch):
        config = timm.models.get_pretrained_cfg(arch)
        sized = {"img_size": size} if size and config and config.fixed_input_size else {}
        yield partial(timm.create_model, arch, **{**extra, **sized}), config.input_size[-1] if config else 224
    if arch in torchvision.models.list_models(torchvision.models):
        sized = {"image_size": size} if size and arch.startswith("vit_") else {}
        yield partial(torchvision.models.get_model, arch, **sized), 299 if arch == "inception_v3" else 224


def by_architecture(
    path: Path, arch: str, size: int | None, choice: str | None, progress: Progress, extra: Any = None, **recorded: Any
) -> ForeignModel:
    arch, errors = arch.lower().removeprefix("timm/"), []
    for build, usual_size in _builders(arch, size, extra or {}):
        try:
            with _quiet():
                shapes = {name: tensor.shape for name, tensor in build(num_classes=_ODD_COUNT).state_dict().items()}
            sign = max((name for name in shapes if name.endswith("weight")), key=len)
            weights, _, key = read_weights(path, choice, progress, {sign: arch})
            counts = [len(weights[name]) for name in shapes if shapes[name][:1] == (_ODD_COUNT,) and name in weights]
            with _quiet():
                net = load_into(build(num_classes=counts[-1] if counts else 2), weights, arch, progress)
            return traced(net, arch, size or usual_size, sha256_file(path), state_dict=key, **recorded)
        except HanetError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    similar = timm.list_models(f"*{arch.replace('-', '*').replace('_', '*')}*")
    raise HanetError(
        f"neither timm nor torchvision has {arch!r}" + (f"; timm has {listing(similar)}" if similar else "")
    )


def _settings(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise HanetError(f"{path} is not valid JSON: {first_line(error)}") from error


class _Logits(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, pixels: Tensor) -> Any:
        return self.net(pixel_values=pixels).logits


def from_folder(folder: Path, size: int | None, choice: str | None, progress: Progress) -> ForeignModel:
    """As timm or transformers saves a model: `config.json` beside the weights."""
    config = _settings(folder / "config.json")
    files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    if not files:
        raise HanetError(f"{folder} has config.json, but no .safetensors or pytorch_model.bin beside it")
    names = config.get("label_names")
    if "architecture" in config:
        view = config.get("pretrained_cfg", config)
        extra = config.get("model_args", {}) | {key: config[key] for key in ("global_pool",) if key in config}
        recorded = {"classes": names, "mean": view.get("mean"), "std": view.get("std")}
        size = size or view.get("input_size", [None])[-1]
        return by_architecture(files[0], config["architecture"], size, choice, progress, extra, **recorded)
    require("huggingface")
    import transformers

    try:
        with _quiet():
            transformers.logging.disable_progress_bar()
            net, loaded = transformers.AutoModelForImageClassification.from_pretrained(
                folder, local_files_only=True, trust_remote_code=False, output_loading_info=True, dtype=torch.float32
            )
    except (OSError, ValueError, RuntimeError) as error:
        raise HanetError(f"{folder} is not an image classifier that transformers knows: {first_line(error)}") from error
    if lacking := sorted(loaded["missing_keys"]):
        raise HanetError(f"{folder} is not a whole classifier: it lacks {listing(lacking)}")
    view = _settings(folder / "preprocessor_config.json")
    stated = view.get("crop_size") or view.get("size") or config.get("image_size") or 224
    names = [net.config.id2label[place] for place in range(net.config.num_labels)]
    plain = view.get("do_normalize") is False
    return traced(
        _Logits(net).eval(),
        str(net.config.model_type),
        size or (min(filter(None, stated.values())) if isinstance(stated, dict) else stated),
        sha256_text(*map(sha256_file, files)) if files[1:] else sha256_file(files[0]),
        classes=None if names[0] == "LABEL_0" else names,
        mean=[0] * 3 if plain else view.get("image_mean"),
        std=[1] * 3 if plain else view.get("image_std"),
        multi_label=config.get("problem_type") == "multi_label_classification",
    )


def from_program(path: Path, size: int | None) -> ForeignModel:
    try:
        with _quiet():
            program = torch.export.load(path)
    except Exception as error:  # The loader raises nearly every kind of error on a damaged file.
        raise HanetError(f"{path} is not a torch.export program: {first_line(error)}") from error
    names = program.graph_signature.user_inputs
    shapes = [node.meta["val"].shape for node in program.graph.nodes if node.op == "placeholder" and node.name in names]
    if len(shapes) != 1 or len(shapes[0]) != 4:
        raise HanetError(f"{path.name} has the inputs {listing(names)}, and must have one: N x 3 x H x W")
    last = str(program.graph.output_node().all_input_nodes[-1].target).split(".")[1:2]
    activation = {"softmax": "Softmax", "log_softmax": "LogSoftmax", "sigmoid": "Sigmoid"}.get(
        "".join(last).lstrip("_")
    )
    return traced(program, "PyTorch program", size or int(shapes[0][-1]), sha256_file(path), activation=activation)
