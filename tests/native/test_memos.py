"""A memo stands for guards that keep reading the same objects. It may never change an outcome."""

import gc
import operator
import random
import sys
import types
import weakref
from collections import OrderedDict

import pytest

from magpy_nb import _C
from magpy_nb.assemble.program import ProgramWriter
from magpy_nb.ir.steps import Kind, Step

RUNS_TO_LEARN = 4
CODE, DEFAULTS = (vars(types.FunctionType)[name] for name in ("__code__", "__defaults__"))

pytestmark = pytest.mark.skipif(sys.version_info[:3] == (3, 13, 0), reason="dicts have no stamps")


def new_world():
    """Namespaces like a notebook's. Nothing in one is shared with another."""
    scale = float("0.5")

    class Base:
        def forward(self, bias=float("1.5")):
            return scale

    class Layer(Base):
        pass

    class Slotted:
        __slots__ = ("size",)

    layer, slotted = Layer(), Slotted()
    layer.rate, layer.hooks, layer.parts = float("0.25"), OrderedDict(), [slotted, {"a"}]
    slotted.size = int("1000")
    model = Layer()
    model.layer, model.calls = layer, 0
    return {"model": model, "other": {}, "Base": Base, "Slotted": Slotted}


def new_program():
    frames = Step(Kind.FRAMES, None, ())
    writer = ProgramWriter(frames)
    read, check = writer.call, writer.check
    names = read(_C.item_at, frames, 0)
    model = read(_C.dict_entry, names, "model")
    layer = read(_C.dict_entry, read(_C.instance_dict, model), "layer")
    attributes, cls = read(_C.instance_dict, layer), read(_C.type_of, layer)
    check(_C.is_same, cls, read(_C.type_of, model))
    check(_C.is_same, read(_C.native_base, cls), object)
    check(_C.is_subtype, cls, read(_C.dict_entry, names, "Base"))
    check(_C.is_same, read(_C.dict_entry, attributes, "forward"), _C.MISSING)
    rate = read(_C.dict_entry, attributes, "rate")
    check(_C.has_type, rate, float)
    check(_C.is_equal, read(operator.lt, rate, 1.0), True)
    hooks = read(_C.dict_entry, attributes, "hooks")
    check(_C.has_type, hooks, OrderedDict)
    check(_C.is_falsy, read(_C.size_of, hooks))
    forward = read(_C.class_entry, cls, "forward")
    check(_C.has_type, forward, types.FunctionType)
    check(_C.is_same, read(_C.inherited_entry, cls, cls, "forward"), forward)
    check(_C.is_equal, read(getattr, read(_C.field, forward, CODE), "co_name"), "forward")
    check(_C.is_equal, read(_C.item_at, read(_C.field, forward, DEFAULTS), 0), 1.5)
    closure = read(_C.field, forward, vars(types.FunctionType)["__closure__"])
    check(_C.is_equal, read(_C.cell_content, read(_C.item_at, closure, 0)), 0.5)
    parts = read(_C.dict_entry, attributes, "parts")
    slotted = read(_C.item_at, parts, 0)
    size = read(_C.field, slotted, read(_C.class_entry, read(_C.type_of, slotted), "size"))
    check(_C.is_equal, size, 1000)
    check(_C.is_equal, read(_C.size_of, read(_C.item_at, parts, -1)), 1)
    check(_C.are_distinct, attributes, hooks, read(_C.item_at, frames, 1))
    guards_end = len(writer.steps)
    result = read(_C.make_tuple, rate, layer, size)
    return writer.finish(guards_end, len(writer.steps), result)


def run(program, world):
    return program.run([world, world["other"]], None)


def learnt(world, between=lambda world: None):
    program = new_program()
    whole = program.guard_steps
    for _ in range(RUNS_TO_LEARN):
        between(world)
        assert run(program, world)[0] == -1
    assert program.guard_steps < whole / 2
    return program


def set_rate(layer, rate):
    layer.rate = rate


def warmed_set_rate(layer):
    """The interpreter's specialised store takes other paths into an object's dict."""
    twin = type(layer)()
    twin.rate = 0.0
    for _ in range(200):
        set_rate(twin, 0.0)
    for _ in range(200):
        set_rate(layer, layer.rate)
    set_rate(layer, 2.0)


def twice(put, first, last):
    """The last value takes the address that the original had."""
    put(first)
    put(last())


def other_forward():
    scale = 0.5
    return lambda self, bias=1.5: scale


CHANGES = [
    "layer.rate = 2.0",
    "layer.rate = 0.75",
    "layer.rate = 0",
    "warmed_set_rate(layer)",
    "del layer.rate",
    "vars(layer)['rate'] = 2.0",
    "vars(layer).update(rate=2.0)",
    "vars(layer).pop('rate')",
    "vars(layer).popitem()",
    "vars(layer).clear()",
    "vars(layer).setdefault('forward', len)",
    "object.__setattr__(layer, 'forward', len)",
    "layer.__dict__ = vars(layer) | {'rate': 2.0}",
    "layer.__class__ = Base",
    "layer.hooks[0] = len",
    "layer.hooks = {}",
    "layer.parts.reverse()",
    "layer.parts.append(set())",
    "layer.parts[1].add('b')",
    "layer.parts[:] = [Slotted(), {'a'}]",
    "layer.parts[0].size = 1001",
    "del layer.parts[0].size",
    "twice(lambda size: setattr(layer.parts[0], 'size', size), 0, lambda: int('1001'))",
    "Slotted.size = 1000",
    "Base.forward = None",
    "type(layer).forward = other_forward()",
    "type(layer).__bases__ = (type('Other', (), {}),)",
    "Base.forward.__code__ = other_forward().__code__",
    "Base.forward.__defaults__ = (2.5,)",
    "Base.forward.__closure__[0].cell_contents = 0.75",
    "cell = Base.forward.__closure__[0]\n"
    "twice(lambda value: setattr(cell, 'cell_contents', value), None, lambda: float('0.75'))",
    "del Base.forward.__closure__[0].cell_contents",
    "model.layer = None",
    "model.layer = type(layer)()",
    "world['model'] = None",
    "world['other'] = layer.hooks",
    "world.update(new_world())",
]


def apply(change, world):
    model = world["model"]
    exec(change, globals() | world | {"world": world, "layer": model.layer})


def count_a_call(world):
    world["model"].calls += 1
    world["turn"] = object()


@pytest.mark.parametrize("between", [lambda world: None, count_a_call])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen(change, between):
    world = new_world()
    program = learnt(world, between)
    before = run(program, world)[0], world["model"].layer.rate, id(world["model"].layer)
    apply(change, world)
    failed, found = run(program, world)
    assert (failed, found) == run(new_program(), world)
    assert failed >= 0 or (failed, found[0], id(found[1])) != before


def test_a_dict_that_keeps_changing_does_not_spoil_what_it_leads_to():
    world = new_world()
    program = learnt(world, count_a_call)
    steps = program.guard_steps
    for _ in range(50):
        count_a_call(world)
        assert run(program, world)[0] == -1 and program.guard_steps == steps


def test_a_miss_leaves_the_memo_and_a_new_model_gets_its_own():
    world = new_world()
    program = learnt(world)
    steps = program.guard_steps
    assert program.check([{}, {}])[0] >= 0 and program.guard_steps == steps
    world = new_world()
    assert run(program, world)[0] == -1 and program.guard_steps > steps
    for _ in range(4 * RUNS_TO_LEARN):
        assert run(program, world)[0] == -1
    assert program.guard_steps == steps


def test_what_changed_only_at_first_is_remembered_later():
    program, world = new_program(), new_world()
    for one in [new_world() for _ in range(RUNS_TO_LEARN)] + [world] * 100:
        assert run(program, one)[0] == -1
    assert program.guard_steps == learnt(world).guard_steps


def test_it_keeps_nothing_alive():
    world = new_world()
    program = learnt(world)
    layer = world["model"].layer
    references = list(map(weakref.ref, (layer, type(layer), layer.forward.__func__, layer.hooks)))
    del world, layer
    gc.collect()
    assert not any(reference() is not None for reference in references)
    assert run(program, new_world())[0] == -1


def test_worlds_that_take_each_others_addresses():
    chance, program, memos = random.Random(0), new_program(), 0
    whole = program.guard_steps
    for _ in range(300):
        world = new_world()
        for _ in range(chance.choice([1, 150])):
            assert run(program, world)[0] == -1
        memos += program.guard_steps < whole
        apply(chance.choice(CHANGES), world)
        assert run(program, world) == run(new_program(), world)
        del world
        gc.collect(1)
    assert memos > 30
