"""Writes programs from `grammar.txt` and `world.txt`. All choices are read from strings of bytes.

Each statement and each change has bytes of its own, and a zero picks the simplest form. So a
program stays valid, and gets simpler, as Hypothesis drops strings and lowers bytes.
"""

import functools
import re
import textwrap
from pathlib import Path
from typing import NamedTuple

from hypothesis import strategies as st

DEPTH = 3
MAX_NESTING = 2
_HOLE = re.compile(r"\$(\w+)")
_NAME = re.compile(r"(?<![\w.$'])[A-Za-z_]\w*")
_CONTINUES = re.compile(r" |& |else:|except |finally:")


def _sections(name):
    text = re.sub(r"(?m)^(#.*)?\n", "", (Path(__file__).parent / name).read_text())
    _, *parts = re.split(r"(?m)^\[(=?\w+)\]\n", text)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _forms(section):
    forms = []
    for line in section.splitlines():
        if _CONTINUES.match(line):
            forms[-1] += "\n" + line.removeprefix("& ")
        else:
            forms += line.split(" ; ")
    return forms


def forms_in(name):
    return {sort: _forms(section) for sort, section in _sections(name).items()}


@functools.lru_cache(4096)
def names_in(source):
    return frozenset(_NAME.findall(source))


WORLD = _sections("world.txt")
GRAMMAR = forms_in("grammar.txt")
LOCALS = [sort[1:] for sort in GRAMMAR if sort.startswith("=")]
FUNCTIONS = ("helper", "produce", "managed")
GLOBALS = frozenset({*WORLD, *FUNCTIONS})
# A program has a few of these themes, so that its statements and its changes meet.
THEMES = [
    frozenset(names.split())
    for names in (
        "n k flag",
        "n rate word",
        "xs zs ys",
        "xs ys pair point queue",
        "d d2 e",
        "d e ordered tally table",
        "seen group",
        "box other mine Box",
        "box slot mine Box",
        "bump hook fn",
        "helper managed fn",
        "produce stream it",
        "log kept Mortal",
        "y tensors ts",
        "X Y u g",
        "X u g y at count",
        "w layer",
        "w tracked y",
        "odd n pair box other",
        "record Record proxy",
        "xs ys stack Stack",
        "d e lookup Lookup spread",
        "it stream Countdown xs ys",
    )
]
# These may run generated code, so generated functions leave them alone: nothing recurses.
REENTRANT = frozenset({*FUNCTIONS, "fn", "hook", "it", "stream", "kept", "def", "return"})
STATEMENTS = frozenset(
    "statement on_sizes on_tensors on_objects control block loop risk produced".split()
)
_THEMED = frozenset().union(*THEMES)
_LEAVES = {
    sort: [names_in(form) for form in forms if "$" not in form] for sort, forms in GRAMMAR.items()
}


class Program(NamedTuple):
    setup: str  # It defines `run`, unless the program is a cell.
    cell: str | None
    changes: list[str]  # one before each call
    dynamic: bool | None = None

    def __repr__(self):
        calls = (f"{change}\n{'# the cell' if self.cell else 'run()'}" for change in self.changes)
        cell = [f"# The cell:\n{self.cell}\n"] if self.cell else []
        return "\n".join(
            ["", f"# dynamic={self.dynamic}", self.setup, *cell, *map(str.strip, calls)]
        )


class Writer:
    """Expands forms, leaving out those that hold a banned name."""

    def __init__(self, choices, banned):
        self.choices = iter(choices)
        self.banned = frozenset(banned)

    def pick(self, options):
        return options[next(self.choices, 0) % len(options)]

    def write(self, sort, depth=DEPTH, nesting=0, banned=frozenset()):
        if sort == "inner_declarations":
            return "$declarations"
        if sort.startswith("inner_"):
            sort = sort.removeprefix("inner_")
            banned |= {"fuel"} if sort == "loop" else REENTRANT
        if sort == "control" and nesting >= MAX_NESTING:
            sort = "on_tensors"
        leaves, others = _allowed(sort, self.banned | banned)
        if sort in STATEMENTS or not leaves or sort.endswith("_place"):
            form = self.pick(leaves + others)
        else:
            is_leaf = not others or depth <= 0 or self.pick(range(DEPTH + 2)) < DEPTH + 1 - depth
            form = self.pick(leaves if is_leaf else others)
        depth = DEPTH - 1 if sort in STATEMENTS else depth - 1
        return self.fill(form, depth, nesting + (sort == "control"), banned)

    def fill(self, form, depth=DEPTH, nesting=0, banned=frozenset()):
        if form.startswith("$grow "):  # The list may be the one that a loop is going through.
            name = self.write("list_name", banned=banned)
            form = form.removeprefix("$grow ").replace("$list_name", name)
            form = f"if len({name}) < 6: {form}"
        if form.startswith("(") and " for " in form:  # It may be stored where it reads from.
            banned |= REENTRANT

        def expand(hole):
            start = form.rfind("\n", 0, hole.start()) + 1
            text = self.write(hole[1], depth, nesting, banned)
            return text.replace("\n", "\n" + " " * (hole.start() - start))

        return _HOLE.sub(expand, form)


@functools.lru_cache(1024)
def _allowed(sort, banned):
    """The forms with no hole, and the others. Those of a theme are there three times."""
    forms = [
        form
        for form in GRAMMAR[sort]
        if banned.isdisjoint(names_in(form)) and _empty(banned).isdisjoint(_HOLE.findall(form))
        for _ in range(1 if _THEMED.isdisjoint(names_in(form)) else 3)
    ]
    leaves = [form for form in forms if "$" not in form]
    return leaves, [form for form in forms if "$" in form]


@functools.lru_cache(64)
def _empty(banned):
    """The sections that have forms with no hole, all of them banned."""
    return {
        sort
        for sort, leaves in _LEAVES.items()
        if leaves and not any(map(banned.isdisjoint, leaves))
    }


def _with_locals(body, writer):
    """The names of the locals that it uses, and the body with their first values before it."""
    used = [name for name in LOCALS if name in names_in(body)]
    return used, "".join(f"{name} = {writer.write('=' + name)}\n" for name in used) + body


def _function(header, body, writer):
    used, body = _with_locals(body, writer)
    shared = ", ".join(sorted(names_in(body) & GLOBALS))
    declared = [f"global {shared}"] if shared else []
    inner = declared + ([f"nonlocal {', '.join(used)}"] if used else [])
    body = body.replace("$declarations", "; ".join(inner) or "pass")
    return header + textwrap.indent("\n".join(["", *declared, body, ""]), "    ")


def _cell(body, writer):
    _, body = _with_locals(body, writer)
    shared = ", ".join(sorted(names_in(body) & {*GLOBALS, *LOCALS}))
    return body.replace("$declarations", f"global {shared}" if shared else "pass")


def _definition(name, writer):
    if name == "helper":
        body = f"{writer.write('block', nesting=1)}\nreturn z + {writer.write('int', 1)}"
        return _function("def helper(z):", body, writer)
    if name == "produce":
        body = "\n".join(["yield z", *(writer.write("produced", nesting=1) for _ in range(2))])
        return _function("def produce(z):", body, writer)
    before, after = writer.write("on_objects"), writer.write("on_objects")
    body = f"{before}\ntry:\n    yield z\nfinally:\n    {after}"
    return _function("@contextlib.contextmanager\ndef managed(z):", body, writer)


def _world(source):
    """The sections that the source needs, each after those that it needs itself."""
    seen, needed = set(), []

    def add(text):
        for name in sorted(names_in(text) & WORLD.keys()):
            if name not in seen:
                seen.add(name)
                add(WORLD[name])
                needed.append(WORLD[name])

    add(source)
    return "".join(needed)


def _changes(steps, world, used, is_resized):
    """Each step changes at most one thing, since a guard that fails would hide a missing one."""
    subjects = GLOBALS | {"abs", "len"}
    banned = subjects - used - {"fill"}
    forms = [form for form in GRAMMAR["change"] if banned.isdisjoint(names_in(form))]
    groups = [
        [form for form in forms if name in names_in(form)] for name in sorted(subjects & used)
    ]
    groups = [group for group in groups if group]
    sized = [line for line in world.splitlines() if names_in(line) & {"rows", "cols"}]
    resizings = [["rows"], ["cols"], ["rows", "cols"]] if "cols" in names_in(world) else [["rows"]]
    changes = ["", ""]
    for choices in steps:
        writer, lines = Writer(choices, banned), []
        kind = writer.pick(["none", *["size" if is_resized else "other"] * 12, "size", "other"])
        if kind == "size":
            for name in writer.pick(resizings):
                lines.append(f"{name} = {writer.write('size_change')}")
            lines += sized
        elif kind == "other":
            lines.append(writer.fill(writer.pick(writer.pick(groups))))
        changes.append("\n".join(lines))
    return changes


def write_program(outline, functions, statements, steps):
    writer = Writer(outline, ())
    is_cell, is_resized = writer.pick(range(5)) == 4, writer.pick(range(3)) == 2
    dynamic = writer.pick([None, None, None, True])
    banned = _THEMED.difference(*(writer.pick(THEMES) for _ in range(writer.pick([1, 2, 2, 3]))))
    writer.banned = banned = banned | {"return"} if is_cell else banned
    sort = "on_sizes" if is_resized else "statement"
    body = "\n".join(Writer(choices, banned).write(sort) for choices in statements)
    # Code with no tensor work is left to plain Python, where it would test nothing.
    last = f"p * {writer.write('number', 1)}, {writer.write('any', 1)}"
    shown = "".join(f", {name}" for name in LOCALS if name in names_in(body))
    if is_cell:
        source = cell = _cell(f"{body}\nresult = {last}", writer)
    else:
        source, cell = _function("def run():", f"{body}\nreturn {last}{shown}", writer), None
    inner = Writer(functions, banned | REENTRANT)
    defined = "".join(_definition(name, inner) for name in FUNCTIONS if name in names_in(source))
    world = _world(source + defined)
    setup = f"import copy, json, random, sys\nrows, cols = 4, 3\n{world}{defined}"
    setup += "" if is_cell else source
    used = names_in(source + defined) | (names_in(world) & {"Box"})
    return Program(setup, cell, _changes(steps, world, used, is_resized), dynamic)


def _choices(size):
    return st.binary(min_size=size, max_size=size)


def programs():
    statements = st.lists(_choices(64), min_size=1, max_size=6)
    steps = st.lists(_choices(12), min_size=6, max_size=9)
    return st.builds(write_program, _choices(40), _choices(96), statements, steps)
