"""The errors that a user can act on. Anything else that is raised is a bug."""

import importlib.util
import shlex
import sys
from collections.abc import Sequence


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


def require(extra: str, *modules: str) -> None:
    for module in modules:
        if not is_installed(module):
            raise HanetError(f"{module} is not installed: run {install_command(extra)}")


def listing(items: Sequence[object], most: int = 5) -> str:
    """The first few of many culprits, for a message."""
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def first_line(error: BaseException) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
