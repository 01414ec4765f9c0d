"""A case made real: its target and its inputs, the same in every process that builds it."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import math
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from magpy_nb import torch_compat
from magpy_nb.tools.bench.plan import GRADIENT, Case, Input
from magpy_nb.tools.command import as_bad_input
from magpy_nb.wrappers import CompiledCallable, CompiledModule, wrapping_function

Call = Callable[[], Any]
MAX_RESULT_DEPTH = 12


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def without_jit(target: Any) -> Any:
    """What either `compile` was given, so that the eager side is eager."""
    if isinstance(target, CompiledModule):
        return without_jit(target._magpy_module)
    if isinstance(target, nn.Module):
        original = torch_compat.module_under_dynamo(target)
        return target if original is None else without_jit(original)
    if not isinstance(target, CompiledCallable) and not _is_compiled_function(target):
        return target
    original = without_jit(target.__wrapped__)
    if not hasattr(target, "example_inputs") or hasattr(original, "example_inputs"):
        return original
    return _with_examples(original, target.example_inputs)


def _is_compiled_function(target: Any) -> bool:
    if not inspect.isfunction(target) or not hasattr(target, "__wrapped__"):
        return False
    is_ours = target.__code__ in wrapping_function.__code__.co_consts
    # A decorator on top of torch's copies its attributes, but is written elsewhere.
    return is_ours or torch_compat.is_dynamo_wrapper(target)


def _with_examples(function: Any, examples: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    vars(call)["example_inputs"] = examples
    return call


class Workload:
    def __init__(self, case: Case, found: Any) -> None:
        self.case = case
        self.device = torch.device(case.device)
        self._dtype = getattr(torch, case.dtype) if case.dtype else None
        self._generator = torch.Generator().manual_seed(case.seed)
        if self.device.type == "cuda" and (self.device.index or 0) >= torch.cuda.device_count():
            raise case.place.error(f"this machine has no device {case.device}")
        with as_bad_input(self.case.place.error, f"{case.target} can't be set up"):
            self.target = self._make_target(without_jit(found))
            self.args, self.kwargs = self._make_inputs()
        self._check_signature()
        self._inputs = tensors_in((self.args, self.kwargs))
        module = getattr(self.target, "__self__", self.target)
        is_module = isinstance(module, nn.Module)
        self._state = dict(module.state_dict(keep_vars=True)) if is_module else {}
        self._state = {name: one for name, one in self._state.items() if isinstance(one, Tensor)}
        self._state |= {f"input {at}": one for at, one in enumerate(self._inputs)}
        self._at_first = {name: one.detach().clone() for name, one in self._state.items()}
        self._leaves = {name: one for name, one in self._state.items() if one.requires_grad}
        self._seeds: list[Tensor] | None = None

    @property
    def shapes(self) -> str:
        if self.case.inputs is not None:
            return self.case.shapes
        return ",".join(Input(tuple(one.shape)).label for one in self._inputs) or "none"

    def bind(self, function: Callable[..., Any]) -> Call:
        """`function` is the target as a side runs it."""
        args, kwargs, leaves = self.args, self.kwargs, list(self._leaves.values())
        if not self.case.backward:
            return lambda: function(*args, **kwargs)

        def with_gradients() -> Any:
            result = function(*args, **kwargs)
            outputs = [one for one in tensors_in(result) if one.requires_grad]
            if not outputs or not leaves:
                cause = "`backward` needs a result that depends on a float input or a parameter"
                raise self.case.place.error(cause)
            # With seeds of one, a softmax's gradient would be zero whatever the code.
            self._seeds = self._seeds or [self._normal(one.shape).to(one) for one in outputs]
            return result, torch.autograd.grad(outputs, leaves, self._seeds, allow_unused=True)

        return with_gradients

    def observe(self, call: Call) -> dict[str, Any]:
        """All that one call gives and writes, from the state that the case began with."""
        with torch.no_grad():
            for name, tensor in self._state.items():
                tensor.copy_(self._at_first[name])
        seed_all(self.case.seed)
        result, gradients = call() if self.case.backward else (call(), ())
        values = dict(_flattened(result, "result"))
        for name, gradient in zip(self._leaves, gradients, strict=False):
            # One that is left out stands for zeros.
            gradient = torch.zeros_like(self._leaves[name]) if gradient is None else gradient
            values |= _flattened(gradient, f"{GRADIENT} {name}")
        for name, tensor in self._state.items():
            # Weights that no side writes to need not travel.
            if not torch.equal(tensor, self._at_first[name]):
                values |= _flattened(tensor, f"{name} after the call")
        return values

    def has_drawn(self) -> bool:
        """Whether the call that was observed took random numbers from torch."""
        generators = torch.get_device_module(self.device) if self.device.type == "cuda" else torch
        after = generators.get_rng_state()
        seed_all(self.case.seed)
        return not torch.equal(after, generators.get_rng_state())

    def _make_target(self, found: Any) -> Any:
        case = self.case
        if isinstance(found, type) or case.init is not None:
            if isinstance(found, nn.Module):
                raise case.place.error(f"{case.target} is built already, and takes no `init`")
            found = found(*case.init) if isinstance(case.init, list) else found(**case.init or {})
        elif isinstance(getattr(found, "__self__", found), nn.Module):
            found = copy.deepcopy(found)  # An imported one would carry its state to the next case.
        if not callable(found):
            raise case.place.error(f"{case.target} gives a {type(found).__name__}, no function")
        module = getattr(found, "__self__", found)
        if isinstance(module, nn.Module):
            module.to(self.device, self._dtype if _is_float(self._dtype) else None)
            if case.train is not None:
                module.train(case.train)
        return without_jit(found)

    def _make_inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.case.inputs is None:
            args, kwargs = torch_compat.map_leaves(self._adopt, self._built_in_inputs())
        else:
            made = [(one.keyword, self._random(one)) for one in self.case.inputs]
            args = tuple(tensor for keyword, tensor in made if keyword is None)
            kwargs = {keyword: tensor for keyword, tensor in made if keyword is not None}
        return args, kwargs | self.case.kwargs

    def _built_in_inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        examples = getattr(self.target, "example_inputs", None)
        if examples is None:
            cause = f"give `shapes`, since {self.case.target} has no `example_inputs`"
            raise self.case.place.error(cause)
        examples = examples() if callable(examples) else examples
        if isinstance(examples, Mapping):
            return (), dict(examples)
        return (tuple(examples) if isinstance(examples, tuple | list) else (examples,)), {}

    def _adopt(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        dtype = self._dtype if _is_float(value.dtype) else None
        return self._as_input(value.detach().to(self.device, dtype, copy=True))

    def _random(self, spec: Input) -> Tensor:
        """Drawn on the CPU, so that every device gets the same values."""
        dtype = getattr(torch, spec.dtype) if spec.dtype else self._dtype or self._own_dtype()
        if not _is_float(dtype):
            low, high = map(math.ceil, spec.bounds or (0, 2))
            values = torch.randint(low, high, spec.shape, generator=self._generator, dtype=dtype)
        elif spec.bounds:
            values = torch.empty(spec.shape).uniform_(*spec.bounds, generator=self._generator)
        else:
            values = self._normal(spec.shape, torch.complex64 if dtype.is_complex else None)
        return self._as_input(values.to(self.device, dtype))

    def _own_dtype(self) -> torch.dtype:
        module = getattr(self.target, "__self__", self.target)
        weights = module.parameters() if isinstance(module, nn.Module) else ()
        return next((one.dtype for one in weights if _is_float(one.dtype)), torch.float32)

    def _normal(self, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=dtype)

    def _as_input(self, tensor: Tensor) -> Tensor:
        return tensor.requires_grad_(self.case.backward and _is_float(tensor.dtype))

    def _check_signature(self) -> None:
        function = self.target.forward if isinstance(self.target, nn.Module) else self.target
        try:
            signature = inspect.signature(function, follow_wrapped=False)
        except (TypeError, ValueError):  # Native functions have none.
            return
        with as_bad_input(
            self.case.place.error, f"{self.case.target} can't take {self.case.shapes}"
        ):
            signature.bind(*self.args, **self.kwargs)


def _is_float(dtype: torch.dtype | None) -> bool:
    return dtype is not None and (dtype.is_floating_point or dtype.is_complex)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return [leaf for leaf in torch_compat.leaves(value) if isinstance(leaf, Tensor)]


def _flattened(value: Any, name: str, within: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Tensors and plain values, which another process can read without the user's classes."""
    inner = (*within, id(value))
    if isinstance(value, Tensor):
        yield name, value.detach().to_dense().as_subclass(Tensor).to("cpu", copy=True)
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        yield name, torch.tensor(np.array(value))
    elif value is None or type(value) in (bool, int, float, complex, str, bytes):
        yield name, value
    elif id(value) in within or len(within) >= MAX_RESULT_DEPTH:
        return
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(item, f"{name}[{key!r}]", inner)
    else:
        yield f"type of {name}", type(value).__name__
        is_record = dataclasses.is_dataclass(value)
        fields = [field.name for field in dataclasses.fields(value)] if is_record else []
        for key in fields or ([] if callable(value) else getattr(value, "__dict__", [])):
            yield from _flattened(getattr(value, key), f"{name}.{key}", inner)
