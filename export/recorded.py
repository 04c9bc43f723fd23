"""What `hanet train` records in a checkpoint, so that `export` has nothing to guess."""

from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from ..edge.bundle.manifest import Record, Used
from ..edge.bundle.model import Baseline, Classes, Network, Preprocessing
from ..edge.core.errors import HanetError, require, validation_message

KEY = "hanet"
TRAINED_KEY = "hanet_trained"
VALIDATED_KEY = "hanet_validated"
_Kind = TypeVar("_Kind", bound=Record)


class Recorded(Record):
    network: Network | Baseline
    preprocessing: Preprocessing
    classes: Classes = Classes()


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def _read(checkpoint: Path, key: str, kind: type[_Kind]) -> _Kind | None:
    if not checkpoint.is_file() or not is_safetensors(checkpoint):
        return None
    require("export")
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(checkpoint, "numpy") as tensors:
            text = (tensors.metadata() or {}).get(key)
        return kind.model_validate_json(text) if text else None
    except SafetensorError:
        return None  # Reading its weights will name the damage.
    except ValidationError as error:
        raise HanetError(f"{checkpoint} records settings that are not valid: {validation_message(error)}") from error


def read_recorded(checkpoint: Path) -> Recorded | None:
    return _read(checkpoint, KEY, Recorded)


def read_trained(checkpoint: Path) -> Used:
    """The frames and cases that shaped its weights, as far as `hanet train` knows them."""
    return _read(checkpoint, TRAINED_KEY, Used) or Used()


def read_validated(checkpoint: Path) -> Used:
    """Those of them that only chose an epoch."""
    return _read(checkpoint, VALIDATED_KEY, Used) or Used()
