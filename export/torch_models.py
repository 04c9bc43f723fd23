"""Classifiers from timm, torchvision and transformers, and `torch.export` programs. PyTorch writes their ONNX."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import PIL.Image
import timm
import torch
import torchvision
from torch import Tensor, nn

from ..edge.core.errors import HanetError, explained, first_line, listing, require
from ..edge.core.files import sha256_file, sha256_text
from ..edge.core.progress import Progress
from ..edge.imaging.frames import Floats
from .checkpoint import load_into, read_weights
from .configs import CONFIG, PROCESSOR, described_by, probed, read_config
from .foreign import ForeignModel
from .preprocessing import Known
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


def traced(module: nn.Module, name: str, sha256: str, **facts: Any) -> ForeignModel:
    """`module` is in evaluation mode."""

    def run(planar: Floats) -> Floats:
        problem = f"{name} cannot take frames of {planar.shape[-1]} pixels"
        with explained(problem, AssertionError, RuntimeError, ValueError), torch.no_grad():
            output = module(torch.from_numpy(planar))
        if not isinstance(output, Tensor):
            raise HanetError(f"{name} gives several outputs, as a detector does. It must be a classifier, with one")
        return np.asarray(output)

    def to_onnx(*sides: int) -> onnx.ModelProto:
        example = (torch.zeros(1, 3, *sides),)
        with _quiet():
            try:
                program = torch.onnx.export(module, example, dynamo=True, opset_version=OPSET, verbose=False)
            except torch.onnx.OnnxExporterError as error:
                raise HanetError(
                    f"PyTorch cannot write {name} as ONNX: {first_line(error.__cause__ or error)}"
                ) from error
        assert program is not None
        model: onnx.ModelProto = program.model_proto
        return model

    return ForeignModel(name, run, to_onnx, sha256, module=module, **facts)


def _builders(
    arch: str, size: int | None, extra: Mapping[str, Any]
) -> Iterator[tuple[Callable[..., nn.Module], Known, bool]]:
    """The networks of that name, each with its usual settings and whether it is built for one size.

    timm and torchvision share some names, but not all keys.
    """
    if timm.is_model(arch):
        config = timm.models.get_pretrained_cfg(arch) or timm.models.PretrainedCfg()
        sized = {"img_size": size} if size and config.fixed_input_size else {}
        usual: Known = {"size": config.input_size[-1], "normalisation": (config.mean, config.std)}
        yield partial(timm.create_model, arch, **{**sized, **extra}), usual, config.fixed_input_size
    if arch in torchvision.models.list_models(torchvision.models):
        sized = {"image_size": size} if size and arch.startswith("vit_") else {}
        usual = {"size": 299 if arch == "inception_v3" else 224}
        yield partial(torchvision.models.get_model, arch, **sized), usual, arch.startswith("vit_")


def by_architecture(
    path: Path, arch: str, size: int | None, choice: str | None, progress: Progress, extra: Any = None
) -> ForeignModel:
    arch, errors = arch.lower().removeprefix("timm/"), []
    for build, usual, is_fixed in _builders(arch, size, extra or {}):
        try:
            with _quiet():
                shapes = {name: tensor.shape for name, tensor in build(num_classes=_ODD_COUNT).state_dict().items()}
            sign = max((name for name in shapes if name.endswith("weight")), key=len)
            weights, _, key = read_weights(path, choice, progress, {sign: arch})
            counts = [len(weights[name]) for name in shapes if shapes[name][:1] == (_ODD_COUNT,) and name in weights]
            with _quiet():
                net = load_into(build(num_classes=counts[-1] if counts else 2), weights, arch, progress)
            shape = (size or usual["size"],) * 2 if is_fixed else None
            return traced(net, arch, sha256_file(path), state_dict=key, likeliest=usual, shape=shape)
        except HanetError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    similar = timm.list_models(f"*{arch.replace('-', '*').replace('_', '*')}*")
    raise HanetError(
        f"neither timm nor torchvision has {arch!r}" + (f"; timm has {listing(similar)}" if similar else "")
    )


class _Logits(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, pixels: Tensor) -> Any:
        return self.net(pixel_values=pixels).logits


def _with_processor(model: ForeignModel, folder: Path, processor: Callable[[Any], Tensor] | None) -> ForeignModel:
    if processor is None:
        return replace(model, described=described_by(folder))
    with _quiet():
        known, shape = probed(lambda picture: np.asarray(processor(PIL.Image.fromarray(picture))))
    return replace(model, described=described_by(folder, known), shape=model.shape if shape[0] == shape[1] else shape)


def _from_timm(
    folder: Path, files: list[Path], size: int | None, choice: str | None, progress: Progress
) -> ForeignModel:
    if named := [file for file in files if file.name == choice]:
        files, choice = named, None
    if len(files) > 1:
        raise HanetError(
            f"{folder} holds several networks ({listing([file.name for file in files])}): add the one that you "
            f"evaluated, most likely --state-dict {min((file.name for file in files), key=len)}"
        )
    config = read_config(folder / CONFIG)
    view = config.get("pretrained_cfg", config)
    extra = config.get("model_args", {}) | {key: config[key] for key in ("global_pool",) if key in config}
    size = size or view.get("input_size", [None])[-1]
    model = by_architecture(files[0], config["architecture"], size, choice, progress, extra)
    if not {"input_size", "mean", "std"} <= set(view):
        return _with_processor(model, folder, None)
    library: Any = timm.data
    settings = library.resolve_data_config(pretrained_cfg={"crop_pct": 1.0} | view)
    return _with_processor(model, folder, library.create_transform(**settings))


def from_folder(folder: Path, size: int | None, choice: str | None, progress: Progress) -> ForeignModel:
    """As timm or transformers saves a model: `config.json` beside the weights."""
    files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    if not files:
        raise HanetError(f"{folder} has config.json, but no .safetensors, pytorch_model.bin or model.onnx beside it")
    if "architecture" in read_config(folder / CONFIG):
        return _from_timm(folder, files, size, choice, progress)
    require("huggingface")
    import transformers

    local: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
    problem = f"{folder} is not an image classifier that transformers knows"
    with explained(problem, OSError, ValueError, RuntimeError), _quiet():
        transformers.logging.disable_progress_bar()
        net, loaded = transformers.AutoModelForImageClassification.from_pretrained(
            folder, output_loading_info=True, dtype=torch.float32, **local
        )
        has_processor = (folder / PROCESSOR).exists()
        own = transformers.AutoImageProcessor.from_pretrained(folder, **local) if has_processor else None
    if lacking := sorted(loaded["missing_keys"]):
        raise HanetError(f"{folder} is not a whole classifier: it lacks {listing(lacking)}")
    sha256 = sha256_text(*map(sha256_file, files)) if files[1:] else sha256_file(files[0])
    likeliest = {"size": side} if isinstance(side := getattr(net.config, "image_size", None), int) else {}
    model = traced(_Logits(net).eval(), str(net.config.model_type), sha256, likeliest=likeliest)
    return _with_processor(model, folder, own and (lambda picture: own(picture, return_tensors="pt").pixel_values[0]))


def from_program(path: Path) -> ForeignModel:
    # The loader raises nearly every kind of error on a damaged file.
    with explained(f"{path} is not a torch.export program", Exception), _quiet():
        program = torch.export.load(path)
    names = program.graph_signature.user_inputs
    shapes = [node.meta["val"].shape for node in program.graph.nodes if node.op == "placeholder" and node.name in names]
    if len(shapes) != 1 or len(shapes[0]) != 4:
        raise HanetError(f"{path.name} has the inputs {listing(names)}, and must have one: N x 3 x H x W")
    last = str(program.graph.output_node().all_input_nodes[-1].target).split(".")[1:2]
    activation = {"softmax": "Softmax", "log_softmax": "LogSoftmax", "sigmoid": "Sigmoid"}.get(
        "".join(last).lstrip("_")
    )
    shape = tuple(shapes[0][2:]) if all(isinstance(side, int) for side in shapes[0][2:]) else None
    sha256 = sha256_file(path)
    return traced(program.module().float(), f"PyTorch program {sha256[:8]}", sha256, activation=activation, shape=shape)
