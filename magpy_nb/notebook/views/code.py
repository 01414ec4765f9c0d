"""Source code with highlighting, and the change that one pass made."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence

from pygments.lexers import get_lexer_by_name
from pygments.token import Token

from magpy_nb.backends.inductor.steps import Version
from magpy_nb.notebook.views import markup
from magpy_nb.notebook.views.markup import Html, count, tag

MAX_LINES = 1500
_COLOURS = {
    Token.Comment: markup.GREY,
    Token.Keyword: markup.PURPLE,
    Token.String: markup.GREEN,
    Token.Number: markup.ORANGE,
    Token.Name.Function: markup.BLUE,
    Token.Name.Decorator: markup.BLUE,
}
_BACKGROUNDS = {"+": f"{markup.GREEN}2e", "-": f"{markup.RED}2e"}


def listing(lines: Sequence[str], language: str | None = None) -> Html:
    text = "\n".join(lines[:MAX_LINES])
    return _block([text if language is None else highlighted(text, language)], len(lines))


def step(versions: Sequence[Version], at: int) -> Html:
    """The first version whole, and each other as a change to the one before."""
    lines = versions[at].text.splitlines()
    if at == 0:
        return markup.join(markup.note(count(len(lines), "line")), listing(lines, "python"))
    before = versions[at - 1].text.splitlines()
    changes = list(difflib.unified_diff(before, lines, lineterm="", n=2))[2:]
    added, removed = (sum(line[0] == sign for line in changes) for sign in "+-")
    summary = markup.note(f"{count(added, 'line')} added, {removed:,} removed")
    if len(changes) > MAX_LINES or 2 * removed > len(before):  # They would bury what is new.
        changes = [line for line in changes if line[0] != "-"]
        summary = markup.join(summary, markup.note("The removed lines are left out."))
    return markup.join(summary, _block(map(_changed_line, changes[:MAX_LINES]), len(changes)))


def _changed_line(line: str) -> Html:
    if line.startswith("@@"):
        return tag("div", "⋯", style=markup.MUTED)
    style = f"background: {_BACKGROUNDS.get(line[0], 'none')}"
    return tag("div", f"{line[0]} ", highlighted(line[1:], "python"), style=style)


def highlighted(text: str, language: str) -> Html:
    parts = []
    for kind, word in get_lexer_by_name(language, ensurenl=False).get_tokens(text):
        colour = next((colour for known, colour in _COLOURS.items() if known in kind.split()), None)
        parts.append(word if colour is None else tag("span", word, style=f"color: {colour}"))
    return markup.join(*parts)


def _block(parts: Iterable[str], lines: int) -> Html:
    style = f"{markup.MONOSPACE}; white-space: pre; padding: 8px; background: #8881"
    style += "; overflow: auto; max-height: 26em"
    rest = markup.note(f"The first {MAX_LINES:,} of {lines:,} lines.") if lines > MAX_LINES else ""
    return markup.join(tag("div", *parts, style=style), rest)
