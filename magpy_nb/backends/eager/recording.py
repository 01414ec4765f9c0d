"""Runs a graph's nodes on a tape, which gives the schedule of eager's kernels."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from magpy_nb import _C
from magpy_nb.backends.eager import hazards
from magpy_nb.backends.eager.tape import TO_LIST, StandIns, Tape, on_own_storage
from magpy_nb.ir import branches, functions, generators
from magpy_nb.ir.graph import (
    CHECKPOINT,
    DEFINE,
    PART,
    RESUME,
    STATE_OF,
    Graph,
    Node,
    Op,
    refs_in,
    resolved,
)
from magpy_nb.ir.schedule import Call, Schedule

_EXPECT = Op("branch", "expect")


def record(graph: Graph, inputs: Sequence[Tensor]) -> Schedule:
    """It writes to the inputs, draws random numbers and changes grad mode, as the graph does."""
    values: dict[int, Any] = dict(enumerate(map(on_own_storage, inputs)))
    tape = Tape(list(values.values()), graph.gpu)
    first, used = len(inputs), [list(refs_in((node.args, node.kwargs))) for node in graph.nodes]
    last_use = {ref.index: at for at, refs in enumerate(used) for ref in refs}
    last_use |= {ref.index: -1 for ref in graph.outputs}
    numbers: set[int] = set()  # the values that are changing numbers
    for at, node in enumerate(graph.nodes):
        _C.poll_interrupt()
        args = resolved(node.args, values)
        if node.op == TO_LIST and node.args[0].index in graph.numbers:
            values[first + at] = tape.stand_ins(node.args[0].index, args[0].tolist())
        elif node.op == _EXPECT:
            tape.note(Call(branches.expect, args, {}, needs_host=True))
        elif node.op == RESUME:  # One thread at a time runs a schedule, so it keeps this copy.
            values[first + at] = generator = generators.resume(*args)
            tape.note(Call(generator.set_state, args, {}))
        elif node.op == STATE_OF:
            values[first + at] = state = generators.state_of(*args)
            tape.note(Call(args[0].get_state, (), {}), state)
        elif node.op == DEFINE:
            functions.define(functools.partial(args[0], caller=tape.run_within), *args[1:])
        elif node.op == CHECKPOINT:
            changing = [values[ref.index] for ref in used[at] if ref.index in numbers]
            block = functools.partial(args[0], caller=functools.partial(_run, tape, changing))
            values[first + at] = tape.run(node, (block, *args[1:]), {}, [])
        elif node.op == PART and type(args[0]) is not Tensor:
            values[first + at] = args[0][args[1]]
            if type(args[0]) is StandIns:
                numbers.add(first + at)
        else:
            kwargs = resolved(node.kwargs, values)
            if graph.gpu is None:
                hazards.check_node(node, [values[ref.index] for ref in used[at]])
            given = [values[ref.index] for ref in used[at] if ref.index in numbers]
            values[first + at] = tape.run(node, args, kwargs, given)
        for index in (first + at, *(ref.index for ref in used[at])):
            if last_use.get(index, at) == at:
                values.pop(index, None)
    return tape.finish([values[ref.index] for ref in graph.outputs])


def _run(
    tape: Tape, changing: list[float], node: Node, args: Any, kwargs: Any, given: list[Any]
) -> Any:
    """For a node of a checkpointed block, whose other numbers are sizes."""
    numbers = [one for one in given if any(one is number for number in changing)]
    return tape.run_within(node, args, kwargs, numbers)
