"""What every command has: `--json`, `--debug`, shared groups of options, and errors without a traceback."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar, get_args

import typer

from ..edge.core.errors import HanetError, first_line
from ..edge.sources import redact
from .terminal import Terminal
from .topics import CommandsByTask, OptionsByTask

Function = TypeVar("Function", bound=Callable[..., Any])
app = typer.Typer(
    cls=CommandsByTask,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
GROUPS = {"prefilter": typer.Typer(no_args_is_help=True), "contractions": typer.Typer(no_args_is_help=True)}


def _common(
    as_json: Annotated[bool, typer.Option("--json", help="Only JSON on stdout; progress goes to stderr.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.")] = False,
) -> None: ...


def _explain(error: BaseException) -> tuple[str, int]:
    if isinstance(error, HanetError):
        return str(error), error.exit_status
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", 130
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror or first_line(error), 2
    return (
        f"unexpected {type(error).__name__}: {redact(first_line(error))}. Run again with --debug for the traceback",
        2,
    )


def shown_example(line: str) -> str:
    return f"Example: `{line}`"


@dataclass(frozen=True)
class Group:
    """In `Annotated`: this function's parameters become options, and its result is the annotated parameter's value."""

    build: Callable[..., Any]


def _builder(parameter: inspect.Parameter) -> Callable[..., Any] | None:
    return next((each.build for each in get_args(parameter.annotation) if isinstance(each, Group)), None)


def _options(function: Callable[..., Any]) -> Iterator[inspect.Parameter]:
    for parameter in inspect.signature(function).parameters.values():
        yield from _options(build) if (build := _builder(parameter)) else [parameter]


def _call(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    builders = {name: _builder(parameter) for name, parameter in inspect.signature(function).parameters.items()}
    return function(**{name: _call(build, given) if build else given[name] for name, build in builders.items()})


def command(example: str) -> Callable[[Function], Function]:
    """Register a function that takes a `Terminal` first, and may return an exit status.

    Its example names it, and its docstring's first sentence stands for it in the list of commands.
    """

    def register(function: Function) -> Function:
        _, *parameters = (p.replace(kind=p.KEYWORD_ONLY) for p in (*_options(function), *_options(_common)))

        def run(**given: Any) -> None:
            terminal = Terminal(given["as_json"])
            try:
                with terminal.working(), redirect_stdout(sys.stderr):  # Whatever a library prints is not a result.
                    status = _call(function, given | {"terminal": terminal})
            except BrokenPipeError:
                raise  # Typer ends quietly when the reader of stdout has gone.
            except (Exception, KeyboardInterrupt) as error:
                if given["debug"]:
                    raise
                message, status = _explain(error)
                terminal.complain(message)
                terminal.result({"type": "error", "error": message, "exit_status": status})
            raise typer.Exit(status or 0)

        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        words = example.split()
        parent, name = (GROUPS[words[1]], words[2]) if words[1] in GROUPS else (app, words[1])
        text = inspect.getdoc(function) or ""
        summary = text.split(". ")[0].removesuffix(".") + "."
        parent.command(name, cls=OptionsByTask, help=text, short_help=summary, epilog=shown_example(example))(run)
        return function

    return register
