"""A graph's nodes in nested groups, so that no level has more rows than the eye can take."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from magpy_nb.ir.graph import PART, Graph

MAX_ROWS = 24


@dataclass(slots=True)
class Group:
    """One op, if it has no children."""

    name: str
    nodes: list[int]
    children: list[Group] = field(default_factory=list)
    # How many such calls come in a row. The children are those of the first.
    repeats: int = 1


def fold(graph: Graph) -> Group:
    """A node that only unpacks results or checks sizes goes with the one before it."""
    leaves: list[Group] = []
    for index, node in enumerate(graph.nodes):
        if leaves and (node.op == PART or node.op.namespace in ("size", "mode")):
            leaves[-1].nodes.append(index)
        else:
            leaves.append(
                Group(node.op.name.strip("_") if "__" in node.op.name else node.op.name, [index])
            )
    return _group("graph", _by_scope(graph, leaves, depth=0))


def _by_scope(graph: Graph, leaves: list[Group], depth: int) -> list[Group]:
    def call_of(leaf: Group) -> tuple[str, int] | None:
        scope = graph.nodes[leaf.nodes[0]].scope
        return scope[depth] if depth < len(scope) else None

    rows: list[Group] = []
    for call, run in itertools.groupby(leaves, call_of):
        members = list(run)
        if call is None or len(members) == 1:
            rows += members
        else:
            rows.append(_group(call[0], _by_scope(graph, members, depth + 1)))
    return _in_chunks(_without_repeats(graph, rows))


def _group(name: str, children: list[Group]) -> Group:
    nodes = [index for child in children for index in child.nodes]
    if len(children) == 1 and children[0].children and children[0].repeats == 1:
        only = children[0]  # A call that only makes another is no level of its own.
        return Group(only.name if name == "graph" else name, nodes, only.children)
    return Group(name, nodes, children)


def _without_repeats(graph: Graph, rows: list[Group]) -> list[Group]:
    def likeness(row: Group) -> object:
        return (row.name, [graph.nodes[at].op for at in row.nodes]) if row.children else id(row)

    merged = []
    for _, run in itertools.groupby(rows, likeness):
        first, *others = run
        nodes = [index for row in (first, *others) for index in row.nodes]
        merged.append(Group(first.name, nodes, first.children, 1 + len(others)))
    return merged


def _in_chunks(rows: list[Group]) -> list[Group]:
    """For code with no calls to fold by, such as an unrolled loop."""
    while len(rows) > MAX_ROWS:
        size = min(-(-len(rows) // MAX_ROWS), MAX_ROWS)
        size = max(size, MAX_ROWS // 2)
        chunks = [rows[at : at + size] for at in range(0, len(rows), size)]
        rows = [_group(f"{chunk[0].name} … {chunk[-1].name}", chunk) for chunk in chunks]
    return rows
