"""Turns a function into a `Graph`, so that the compiler is tested without the monitor."""

import contextlib
import inspect
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from magpy_nb.ir import torch_settings
from magpy_nb.ir.graph import NAMESPACES, Graph, Node, Op, Ref
from magpy_nb.ir.specs import TensorSpec

# The modules whose Python functions offer themselves to a mode before they call native ones.
PYTHON_LAYERS = (torch.nn.functional, torch.functional, torch._tensor)
CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


def native_op(function):
    name = function.__name__
    if name == "__get__":
        return Op("attribute", function.__self__.__name__)
    function = inspect.unwrap(function)
    if function is torch.Tensor.unflatten:  # the native method reports its Python override
        return Op("method", name)
    return next(
        Op(namespace, function.__name__)
        for namespace, space in NAMESPACES.items()
        if getattr(space, function.__name__, None) == function
    )


class Recorder(TorchFunctionMode):
    """Numbers inputs -1, -2, ... until it is known how many there are."""

    def __init__(self, inputs):
        super().__init__()
        self.inputs = list(inputs)
        self.before = [tensor.detach().clone() for tensor in inputs]
        self.versions = [version(tensor) for tensor in inputs]
        self.numbers = {id(tensor): -1 - index for index, tensor in enumerate(inputs)}
        self.calls = []
        self.alive = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch._C._set_grad_enabled:
            return function(*args)
        encoded = self.encode((args, kwargs or {}))
        result = function(*args, **(kwargs or {}))
        several = isinstance(result, tuple | list) and any(map(torch.is_tensor, result))
        is_statement = result is None and function.__name__ != "__get__"
        if torch.is_tensor(result) or several or is_statement:
            whole = self.add(native_op(function), *encoded, result)
            for index, item in enumerate(result if several else ()):
                self.add(Op("operator", "getitem"), (whole, index), {}, item)
        return result

    def add(self, op, args, kwargs, result):
        self.numbers[id(result)] = len(self.calls)
        self.alive.append(result)
        self.calls.append((op, args, kwargs, torch.is_grad_enabled()))
        return Ref(len(self.calls) - 1)

    def encode(self, value):
        return walk(value, lambda leaf: self.ref(leaf) if torch.is_tensor(leaf) else leaf)

    def ref(self, tensor):
        if id(tensor) not in self.numbers:
            self.inputs.append(tensor)
            self.before.append(tensor.detach().clone())
            self.versions.append(version(tensor))
            self.numbers[id(tensor)] = -len(self.inputs)
        return Ref(self.numbers[id(tensor)])

    def renumber(self, leaf):
        if type(leaf) is not Ref:
            return leaf
        return Ref(-1 - leaf.index if leaf.index < 0 else leaf.index + len(self.inputs))


def version(tensor):
    return 0 if tensor.is_inference() else tensor._version


def walk(value, change):
    if type(value) in (tuple, list):
        return type(value)(walk(item, change) for item in value)
    if type(value) is dict:
        return {name: walk(item, change) for name, item in value.items()}
    if type(value) is slice:
        return slice(*walk((value.start, value.stop, value.step), change))
    return change(value)


def record(function, *arguments):
    """The graph and its inputs: the arguments, then other tensors that were used, unchanged."""
    recorder = Recorder(arguments)
    with contextlib.ExitStack() as stack:
        for module in PYTHON_LAYERS:
            for name in set(CHECKS) & set(vars(module)):
                stack.enter_context(mock.patch.object(module, name, lambda *_: False))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        random_state = torch.get_rng_state()
        with recorder:
            result = function(*arguments)
        is_random = not torch.equal(random_state, torch.get_rng_state())
    outputs = () if result is None else (result,) if torch.is_tensor(result) else tuple(result)
    states = list(zip(recorder.inputs, recorder.before, recorder.versions, strict=True))
    mutated = [
        index
        for index, (tensor, before, old_version) in enumerate(states)
        if version(tensor) != old_version or not tensor.isclose(before, 0, 0, True).all()
    ]
    for index in mutated:
        recorder.inputs[index].data.copy_(recorder.before[index])
    graph = Graph(
        inputs=tuple(map(TensorSpec.of, recorder.inputs)),
        nodes=tuple(Node(*walk(call, recorder.renumber)) for call in recorder.calls),
        outputs=walk(recorder.encode(outputs), recorder.renumber),
        output_specs=tuple(map(TensorSpec.of, outputs)),
        mutated=tuple(mutated),
        random_devices=(torch.device("cpu"),) if is_random else (),
        settings=torch_settings.read(),
    )
    return graph, recorder.inputs
