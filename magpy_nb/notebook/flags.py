"""The flags of `%%magpy` and `%magpy on`: parsing them, and completing them."""

from __future__ import annotations

import functools
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from IPython.core.error import TryNext, UsageError

from magpy_nb.backends.choice import BUILT_IN, Backend, backend_names, resolve_backend
from magpy_nb.runtime.options import Options
from magpy_nb.tools import cli

SWITCHES = ("wait", "quiet", "fullgraph", "dynamic", "verify", "cuda_graphs")
FLAGS = ("--backend", *(f"--{switch}".replace("_", "-") for switch in SWITCHES))
COMMANDS = ("on", "off", "reset", "wait", "cache", *cli.MAGICS)
CACHE_COMMANDS = ("clear",)
STATS_FLAGS = ("--text",)


@dataclass(frozen=True, slots=True)
class Settings:
    options: Options
    quiet: bool


# A short cell that is run again would notice the time that reading its flags takes.
_split = functools.lru_cache(shlex.split)


def split_words(line: str) -> list[str]:
    try:
        return list(_split(line, comments=True))
    except ValueError as error:
        raise UsageError(f"can't read {line!r}: {error}") from None


def unknown(what: str, word: str, choices: tuple[str, ...]) -> UsageError:
    return UsageError(f"unknown {what} {word!r}; choose from {', '.join(choices)}")


def parse_flags(
    words: list[str], defaults: Mapping[str, Any], variables: Mapping[str, Any]
) -> Settings:
    values = dict(defaults)
    remaining = iter(words)
    for word in remaining:
        flag, equals, value = word.partition("=")
        if flag == "--backend":
            values["backend"] = value if equals else next(remaining, "")
        elif word in FLAGS:
            values[word.removeprefix("--").replace("-", "_")] = True
        else:
            raise unknown("flag", word, FLAGS)
    backend = _find_backend(values["backend"], variables)
    if values["cuda_graphs"] and not backend.is_own and "--cuda-graphs" in words:
        raise UsageError(f"--cuda-graphs needs the inductor or eager backend, not {backend.name!r}")
    make = _own_settings if backend.is_own else _settings
    return make(backend, *(values[switch] for switch in SWITCHES))


def _settings(
    backend: Backend,
    wait: bool,
    quiet: bool,
    fullgraph: bool,
    dynamic: bool | None,
    verify: bool,
    cuda_graphs: bool | None,
) -> Settings:
    backend = replace(backend, cuda_graphs=cuda_graphs if backend.is_own else None)
    return Settings(Options(backend, wait, fullgraph, dynamic, verify), quiet)


# Records are ready for the very options that they last ran under.
_own_settings = functools.cache(_settings)


def _find_backend(choice: Any, variables: Mapping[str, Any]) -> Backend:
    # Our own names win: a notebook may well hold a model called `eager`.
    if isinstance(choice, str) and choice not in BUILT_IN:
        value = variables.get(choice)
        choice = value if isinstance(value, str) or callable(value) else choice
    try:
        return resolve_backend(choice)
    except ValueError as error:
        raise UsageError(f"{error}, or name a variable that holds a backend") from None


def completions(text_before_cursor: str) -> list[str]:
    """The words that may replace the last, unfinished one on a magic's line."""
    magic, *arguments = text_before_cursor.split()
    if not text_before_cursor[-1].isspace():
        if not arguments:
            return []
        arguments.pop()
    if magic.endswith("magpy_stats"):
        return list(STATS_FLAGS)
    if not magic.startswith("%%"):
        if not arguments:
            return list(COMMANDS)
        if arguments == ["cache"]:
            return list(CACHE_COMMANDS)
        if arguments[0] in cli.MAGICS:
            return _tool_completions(arguments, text_before_cursor)
        if arguments[0] != "on":
            return []
    if arguments[-1:] == ["--backend"]:
        return list(backend_names())
    return [flag for flag in FLAGS if flag not in arguments]


def _tool_completions(arguments: list[str], text_before_cursor: str) -> list[str]:
    word = text_before_cursor.rpartition(" ")[2]
    if word.startswith("-"):
        return [flag for flag in cli.options_of(arguments[0]) if flag not in arguments]
    if arguments[-1] == "--backend":
        return list(backend_names())
    raise TryNext  # to IPython's own completion of paths
