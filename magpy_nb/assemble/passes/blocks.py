"""Folds the nodes of each checkpointed block into one, which holds them as a subgraph."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from magpy_nb.ir.graph import CHECKPOINT, PART, Ref, Subgraph
from magpy_nb.ir.steps import Step, TensorStep, as_node, steps_in


def fold_blocks(
    nodes: list[TensorStep], outputs: Collection[Step]
) -> tuple[list[TensorStep], dict[Step, Step]]:
    """Returns the new nodes, and the part that stands for each result that a block hands out."""
    ends = {node.block: at + 1 for at, node in enumerate(nodes) if node.block is not None}
    if not ends:
        return nodes, {}
    last_use = {step: at for at, node in enumerate(nodes) for step in _operands(node)}
    last_use |= dict.fromkeys(outputs, len(nodes))
    folded: list[TensorStep] = []
    parts: dict[Step, Step] = {}
    start = 0
    while start < len(nodes):
        block = nodes[start].block
        end = start + 1 if block is None else ends[block]
        if block is None:
            folded.append(nodes[start])
        else:
            results = [node for node in nodes[start:end] if last_use.get(node, 0) >= end]
            call = _call(nodes[start:end], results)
            folded.append(call)
            for position, result in enumerate(results):
                parts[result] = part = TensorStep(PART, (call, position), {}, True, result.origin)
                part.spec, part.scope = result.spec, call.scope
                folded.append(part)
        start = end
    return folded, parts


def _call(inner: list[TensorStep], results: list[TensorStep]) -> TensorStep:
    made = set(inner)
    used = dict.fromkeys(step for node in inner for step in _operands(node))
    operands = [step for step in used if step not in made]
    refs: Mapping[Step, Ref] = {step: Ref(at) for at, step in enumerate([*operands, *inner])}
    nodes = tuple(as_node(node, refs) for node in inner)
    subgraph = Subgraph(len(operands), nodes, tuple(refs[result] for result in results))
    draws = any(node.random_device for node in inner)
    call = TensorStep(CHECKPOINT, (subgraph, draws, operands), {}, True, inner[0].origin)
    call.scope = tuple(one for one in inner[0].scope if one in inner[-1].scope)
    return call


def _operands(node: TensorStep) -> list[Step]:
    return list(steps_in((node.args, node.kwargs)))
