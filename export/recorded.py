"""What `hanet train` records in a checkpoint, so that `export` has nothing to guess."""

from pathlib import Path

from pydantic import ValidationError

from ..edge.bundle import validation_message
from ..edge.errors import HanetError, require
from ..edge.manifest import Baseline, Network, Preprocessing, Record
from .torch_backend import MODULES

KEY = "hanet"


class Recorded(Record):
    network: Network | Baseline
    preprocessing: Preprocessing


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def read_recorded(checkpoint: Path) -> Recorded | None:
    if not checkpoint.is_file() or not is_safetensors(checkpoint):
        return None
    require("export", *MODULES)
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(checkpoint, "numpy") as tensors:
            text = (tensors.metadata() or {}).get(KEY)
        return Recorded.model_validate_json(text) if text else None
    except SafetensorError:
        return None  # Reading its weights will name the damage.
    except ValidationError as error:
        raise HanetError(f"{checkpoint} records settings that are not valid: {validation_message(error)}") from error
