"""HTML that escapes whatever is not HTML already, and the words for numbers."""

from __future__ import annotations

import html

from magpy_nb.report.events import Tier

BLUE, GREEN, ORANGE, RED, PURPLE, GREY = "#3b82f6 #1f9d55 #d97706 #e5484d #a05ce6 #888888".split()
MUTED = "opacity: 0.7"
MONOSPACE = "font-family: var(--jp-code-font-family, monospace); font-size: 12px"
TIERS = {
    Tier.PYTHON: (GREY, "plain Python"),
    Tier.OPS: (ORANGE, "op by op"),
    Tier.KERNELS: (BLUE, "eager's kernels"),
    Tier.FUSED: (GREEN, "fused"),
}


class Html(str):
    __slots__ = ()


def tag(name: str, *children: str, **attributes: object) -> Html:
    """An attribute's underscores become hyphens, but for a trailing one, which is dropped."""
    pairs = ((key.rstrip("_").replace("_", "-"), value) for key, value in attributes.items())
    opening = "".join(f' {key}="{html.escape(str(value))}"' for key, value in pairs)
    return Html(f"<{name}{opening}>{join(*children)}</{name}>")


def join(*parts: str) -> Html:
    return Html("".join(part if isinstance(part, Html) else html.escape(part) for part in parts))


def page(*parts: str) -> Html:
    # The classes keep MathJax away from dollar signs in the user's source.
    return tag("div", *parts, class_="tex2jax_ignore mathjax_ignore", style="line-height: 1.45")


def heading(text: str) -> Html:
    return tag("div", text, style="font-weight: 600; margin: 1em 0 0.3em")


def note(text: str) -> Html:
    return tag("div", text, style=f"margin: 0.4em 0; {MUTED}")


def folded(title: str, *content: str, is_open: bool = False) -> Html:
    summary = tag("summary", title, style="cursor: pointer; font-weight: 600; margin: 0.4em 0")
    return tag("details", summary, *content, **{"open": ""} if is_open else {})


def legend(*entries: tuple[str, str]) -> Html:
    """Each entry is a colour and its meaning."""
    parts = (
        tag("span", tag("span", "● ", style=f"color: {colour}"), text, style="margin-right: 1.2em")
        for colour, text in entries
    )
    return tag("div", *parts, style="font-size: 0.9em; margin: 0.2em 0")


def count(number: int, singular: str, plural: str = "") -> str:
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


def duration(seconds: float) -> str:
    size = abs(seconds)
    if size >= 1:
        return f"{seconds:.2f} s"
    if 0 < size < 0.001:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1000:.{0 if size >= 0.1 or not size else 1}f} ms"


def ratio(speed_up: float) -> str:
    return f"{speed_up:.{1 if speed_up >= 1 else 2}f}x"


def named(text: str) -> Html:
    """Names are between backticks."""
    parts = enumerate(text.split("`"))
    return join(*(tag("span", part, style=MONOSPACE) if at % 2 else part for at, part in parts))
