"""The tools' one parser, for `python -m magpy_nb` and for `%magpy`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from magpy_nb.requirements import mention_untested_torch
from magpy_nb.tools.command import BAD_INPUT, FINE, BadInput, Outcome
from magpy_nb.torch_compat import MissingError

# Each is a module of this package, with `add_arguments(parser)` and `run(arguments, variables)`.
TOOLS = {
    "validate": "run saved graphs compiled and in eager, and compare the results",
    "replay": "generate the code of saved graphs again, and show what has changed",
    "bench": "check and time functions on two or more sides, such as eager and magpy_nb",
}
# Saving needs a session, so only a notebook has it.
MAGICS = {"save": "write the session's graphs to a folder", **TOOLS}

PROGRAM, MAGIC = "python -m magpy_nb", "%magpy"
INTERRUPTED = 130
_STATUSES = "exit status: 0 if all is fine, 1 if something was found, 2 for bad input"


class CommandLineError(Exception):
    """The words make no sense to the tool."""


class _HelpShown(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    """Never ends the process, which may be a kernel."""

    def error(self, message: str) -> NoReturn:
        raise CommandLineError(f"{self.prog}: {message}; see --help")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise _HelpShown


class Result(NamedTuple):
    outcome: Outcome
    as_json: bool

    def show(self) -> None:
        text = self.outcome.to_json() if self.as_json else self.outcome.text
        if text:
            print(text, flush=True)
        for problem in self.outcome.problems:
            print(problem, file=sys.stderr)


def _tool(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{name}")


def _parser(name: str, program: str) -> _Parser:
    summary = MAGICS[name]
    parser = _Parser(
        prog=f"{program} {name}",
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=_STATUSES if program == PROGRAM else None,
        # Or a new option would break the scripts that shorten an old one.
        allow_abbrev=False,
    )
    _tool(name).add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def options_of(name: str) -> list[str]:
    actions = _parser(name, MAGIC)._actions
    return [flag for action in actions for flag in action.option_strings if flag.startswith("--")]


def run(
    name: str, words: Sequence[str], variables: Mapping[str, Any], program: str = PROGRAM
) -> Result | None:
    """None if it was only asked for help. Raises `CommandLineError`."""
    try:
        arguments = _parser(name, program).parse_args(words)
    except _HelpShown:
        return None
    try:
        outcome = _tool(name).run(arguments, variables)
    except BadInput as problem:
        outcome = Outcome([], "", BAD_INPUT, [problem])
    except MissingError as name:
        lack = BadInput(
            name.args[0], "this version of torch doesn't have it, and the tool needs it"
        )
        outcome = Outcome([], "", BAD_INPUT, [lack])
    return Result(outcome, arguments.json)


def overview() -> str:
    tools = "\n".join(f"  {name:<10}{summary}" for name, summary in TOOLS.items())
    return (
        f"usage: {PROGRAM} TOOL [--help] ...\n\nCheck the compiler. In a notebook, "
        f"{MAGIC} save DIR writes the graphs to check.\n\ntools:\n{tools}\n\n{_STATUSES}"
    )


def main(words: Sequence[str]) -> int:
    try:
        return _main(words)
    except CommandLineError as error:
        print(error, file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED


def _main(words: Sequence[str]) -> int:
    match words:
        case ["-h" | "--help", *_]:
            print(overview())
            return FINE
        case [name, *rest] if name in TOOLS:
            mention_untested_torch()
            result = run(name, rest, {})
        case [name, *_] if name in MAGICS:
            raise CommandLineError(f"{PROGRAM}: {name} needs a notebook: run {MAGIC} {name} there")
        case [name, *_]:
            choices = ", ".join(TOOLS)
            raise CommandLineError(f"{PROGRAM}: unknown tool {name!r}; choose from {choices}")
        case _:
            raise CommandLineError(overview())
    if result is None:
        return FINE
    try:
        result.show()
    except BrokenPipeError:  # as under `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return result.outcome.exit_status
