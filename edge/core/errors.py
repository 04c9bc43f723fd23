"""The errors that a user can act on. Anything else that is raised is a bug."""

import importlib.util
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pydantic import ValidationError

_EXTRAS = {
    "export": ("torch", "timm", "safetensors"),
    "huggingface": ("transformers",),
    "cluster": ("distributed",),
    "dicom": ("pydicom",),
    "hospital": ("highdicom", "pynetdicom"),
    "sign": ("model_signing", "certifi", "OpenSSL"),
    "pdf": ("weasyprint",),
    "rivals": ("nncf", "openvino"),
    "dev": ("playwright",),
}


class HanetError(Exception):
    """Bad input, or something is missing."""

    exit_status = 2


class CheckFailedError(HanetError):
    """The input was understood, and a check on it did not pass."""

    exit_status = 1


def install_command(extra: str) -> str:
    """This interpreter's pip reads the extra from the installed package, wherever that came from."""
    return f"{shlex.quote(sys.executable)} -m pip install 'hanet-edge[{extra}]'"


def is_installed(module: str) -> bool:
    """Whether a module is there, without paying for its import."""
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


def missing(extra: str) -> str | None:
    """What to install, if one of an extra's modules is not there."""
    absent = next((module for module in _EXTRAS[extra] if not is_installed(module)), None)
    return absent and f"{absent} is not installed: run {install_command(extra)}"


def require(extra: str) -> None:
    if problem := missing(extra):
        raise HanetError(problem)


def listing(items: Sequence[object], most: int = 5) -> str:
    """The first few of many culprits, for a message."""
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def first_line(error: BaseException) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


def validation_message(error: ValidationError) -> str:
    problem = error.errors()[0]
    where = ".".join(str(part) for part in problem["loc"])
    return ": ".join(filter(None, (where, problem["msg"].removeprefix("Value error, "))))


@contextmanager
def explained(problem: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn these kinds of a library's error into ours, which gives the problem and then the library's words."""
    try:
        yield
    except kinds as error:
        cause = validation_message(error) if isinstance(error, ValidationError) else first_line(error)
        raise HanetError(f"{problem}: {cause}") from error


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
