"""What all tools share: their result, their bad input, and the types of their arguments."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from magpy_nb.backends.declined import summary

if TYPE_CHECKING:
    import pandas as pd

FINE, FOUND, BAD_INPUT = 0, 1, 2

MAX_CAUSE = 300


class BadInput(Exception):
    """One line that names a file and what is wrong with it."""

    def __init__(self, path: str | os.PathLike[str], cause: str) -> None:
        super().__init__(os.fspath(path), cause)
        self.path = os.fspath(path)
        self.cause = shortened(printable(" ".join(cause.split())), MAX_CAUSE)

    def __str__(self) -> str:
        return f"{printable(self.path)}: {self.cause}"


@contextlib.contextmanager
def as_bad_input(problem: Callable[[str], BadInput], what: str) -> Iterator[None]:
    """For running the user's code, which may raise anything."""
    try:
        yield
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        raise problem(f"{what}: {summary(error)}") from None


@dataclass(frozen=True)
class Outcome:
    rows: list[dict[str, Any]]
    text: str
    status: int = FINE
    # Bad input that the tool went on after. It is shown on stderr, and makes the exit status 2.
    problems: Sequence[BadInput] = ()
    # A notebook has no exit status. If the user asked for an assertion, its cell stops with this.
    failure: str | None = None

    @property
    def exit_status(self) -> int:
        return BAD_INPUT if self.problems else self.status

    def to_json(self) -> str:
        problems = [{"file": bad.path, "cause": bad.cause} for bad in self.problems]
        whole = {"status": self.exit_status, "rows": self.rows, "problems": problems}
        return json.dumps(_finite(whole), indent=2, allow_nan=False)

    def to_frame(self) -> pd.DataFrame:
        import pandas as pd

        frame = pd.DataFrame(self.rows)
        frame.attrs.update(status=self.exit_status, problems=list(map(str, self.problems)))
        return frame


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become text."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def printable(text: str) -> str:
    """Text from a file must not move a terminal's cursor, or start a new line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def whole_number(least: int, most: float = math.inf) -> Callable[[str], int]:
    """An argument's type."""

    def parse(word: str) -> int:
        if not re.fullmatch(r"[-+]?[0-9]+", word):
            raise argparse.ArgumentTypeError(f"must be a whole number, not {word!r}")
        if int(word) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {word}")
        if int(word) > most:
            raise argparse.ArgumentTypeError(f"must be at most {most}, not {word}")
        return int(word)

    return parse
