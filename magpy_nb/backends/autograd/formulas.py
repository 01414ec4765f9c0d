"""A plan for a dynamic graph has formulas where that of a static one has sizes.

In the worker, `Writer` puts them in the place of symbolic integers. In the kernel, `plan_at` works
them out for the sizes of one run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from magpy_nb import torch_compat
from magpy_nb.backends.autograd.plan import Call, Plan, Stage, Value
from magpy_nb.backends.declined import DeclinedError
from magpy_nb.backends.symbols import Symbols, example_of, is_symbolic
from magpy_nb.ir import sizes
from magpy_nb.ir.graph import Graph, Node, Op, Ref
from magpy_nb.ir.specs import TensorSpec


@dataclass(frozen=True, slots=True)
class Formula:
    source: str  # as `sizes.evaluate` takes it


class Writer:
    def __init__(self, graph: Graph, symbols: Symbols) -> None:
        self._graph = graph
        self._symbols = symbols

    def plan(self, plan: Plan) -> Plan:
        def step(one: Stage | Call) -> Stage | Call:
            if isinstance(one, Call):
                return _call(one, self._write)
            calls = tuple(_call(call, self._write) for call in one.calls)
            seeds = tuple(_spec(spec, self._write) for spec in one.seeds)
            return replace(one, calls=calls, seeds=seeds, backward=self._backward(one.backward))

        places = self._graph.free_numbers
        return replace(
            plan,
            values=tuple(_value(value, self._write) for value in plan.values),
            forward=self._with_formulas(plan.forward, plan.forward.inputs, places),
            steps=tuple(map(step, plan.steps)),
            condition=self._symbols.condition(),
        )

    def _write(self, number: Any) -> Any:
        if isinstance(number, torch.SymFloat):
            return float(number)
        if is_symbolic(number):
            return Formula(self._symbols.formula(number))
        return int(number) if isinstance(number, torch.SymInt) else number

    def _backward(self, graph: Graph) -> Graph:
        """It is given the free numbers after its tensors."""
        carriers = [sizes.carrier_spec(number) for number in self._graph.example]
        places = [(index, "size", 0) for index, _ in enumerate(carriers, len(graph.inputs))]
        return self._with_formulas(graph, (*map(_freed, graph.inputs), *carriers), places)

    def _with_formulas(
        self, graph: Graph, inputs: Sequence[TensorSpec], places: Sequence[tuple[int, str, int]]
    ) -> Graph:
        nodes = [Node(Op("method", read), (Ref(at), dim), {}, False) for at, read, dim in places]
        numbers = [Ref(len(inputs) + position) for position in range(len(nodes))]
        refs: dict[Any, Ref] = {Ref(index): Ref(index) for index in range(len(graph.inputs))}

        def add(node: Node) -> Ref:
            nodes.append(node)
            return Ref(len(inputs) + len(nodes) - 1)

        def refer(argument: Any) -> Any:
            argument = self._write(argument)
            if type(argument) is Formula and argument not in refs:
                operands = argument.source, *numbers
                refs[argument] = add(Node(Op("size", "evaluate"), operands, {}, False))
            return refs[argument] if type(argument) in (Ref, Formula) else argument

        for index, node in enumerate(graph.nodes, len(graph.inputs)):
            args, kwargs = torch_compat.map_leaves(refer, (node.args, node.kwargs))
            refs[Ref(index)] = add(replace(node, args=args, kwargs=kwargs))
        return replace(
            graph,
            inputs=tuple(inputs),
            nodes=tuple(nodes),
            outputs=tuple(map(refer, graph.outputs)),
            output_specs=tuple(map(_freed, graph.output_specs)),
        )


def example_spec(spec: TensorSpec) -> TensorSpec:
    return _spec(spec, lambda number: example_of(number, 0))


def _freed(spec: TensorSpec) -> TensorSpec:
    free = [dim for dim, size in enumerate(spec.shape) if is_symbolic(size)]
    result = example_spec(spec).freed(free)
    implied = result.filled(iter([spec.shape[dim] for dim in free])).stride
    for size, own, other in zip(spec.shape, spec.stride, implied, strict=True):
        if size != 1 and own != other:
            raise DeclinedError("a tensor that it saves has gaps whose size changes")
    return result


def plan_at(plan: Plan, numbers: Sequence[int]) -> Plan:
    """Most values, and the calls of stages, are seldom needed. They are worked out when read."""

    def work_out(number: Any) -> Any:
        return sizes.evaluate(number.source, *numbers) if type(number) is Formula else number

    def step(one: Stage | Call) -> Stage | Call:
        if isinstance(one, Call):
            return _call(one, work_out)
        seeds = tuple(_spec(spec, work_out) for spec in one.seeds)
        return replace(one, calls=_Lazy(one.calls, _call, work_out), seeds=seeds)

    values = _Lazy(plan.values, _value, work_out)
    return replace(plan, values=values, steps=tuple(map(step, plan.steps)))


class _Lazy(Sequence[Any]):
    def __init__(self, items: Sequence[Any], convert: Callable[..., Any], *arguments: Any) -> None:
        self._items, self._convert, self._arguments = items, convert, arguments
        self._made: dict[int, Any] = {}

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, position: Any) -> Any:
        position = range(len(self))[position]
        if position not in self._made:
            self._made[position] = self._convert(self._items[position], *self._arguments)
        return self._made[position]


def _spec(spec: TensorSpec, convert: Callable[[Any], Any]) -> TensorSpec:
    shape, stride = (tuple(map(convert, numbers)) for numbers in (spec.shape, spec.stride))
    return replace(spec, shape=shape, stride=stride)


def _value(value: Value, convert: Callable[[Any], Any]) -> Value:
    return Value(_spec(value.spec, convert), value.owner, convert(value.offset))


def _call(call: Call, convert: Callable[[Any], Any]) -> Call:
    args, kwargs = torch_compat.map_leaves(convert, (call.args, call.kwargs))
    return replace(call, args=args, kwargs=kwargs)
