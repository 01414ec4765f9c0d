"""The operators that a recording may name, and their names in it.

A name is "namespace.name". Ours are listed. Torch's must be operators of ATen that give or write
a tensor, or one of the few bindings that are listed too. That leaves out whatever reads a file or
an address, prints, or calls back into Python.
"""

from __future__ import annotations

import functools
import re
import reprlib

from magpy_nb import torch_compat
from magpy_nb.ir.graph import Op
from magpy_nb.tools.recordings.fields import FormatError


def _named(prefix: str, namespace: str, names: str) -> dict[str, Op]:
    return {f"{prefix}.{name}": Op(namespace, name) for name in names.split()}


_BINARY = "add sub mul truediv floordiv mod pow matmul lshift rshift xor"

# The keys are for ever. If an op is renamed, its entry keeps the key and gets the new name.
LISTED: dict[str, Op] = {
    **_named("autograd", "autograd", "grad backward"),
    **_named("function", "function", "attach define"),
    **_named("recomputation", "recomputation", "checkpoint"),
    **_named("generator", "generator", "resume state_of"),
    **_named("branch", "branch", "expect"),
    **_named("size", "size", "expect expect_rank expect_empty expect_count expect_same"),
    **_named("size", "size", "expect_view carry minimum maximum to_int to_float sqrt floor ceil"),
    **_named("mode", "mode", "set_autocast_enabled set_autocast_dtype"),
    **_named("mode", "mode", "set_autocast_cache_enabled clear_autocast_cache"),
    **_named("operator", "operator", f"{_BINARY} and_ or_ lt le eq ne gt ge"),
    **_named("operator", "operator", " ".join(f"i{name}" for name in f"{_BINARY} and or".split())),
    **_named("operator", "operator", "neg pos abs invert getitem"),
    **_named("attribute", "attribute", "T mT H mH real imag data grad"),
    # Bindings that ATen has under another name, or that tell of a tensor's layout.
    **_named("torch", "torch", "asarray spmm numel is_same_size result_type"),
    **_named("method", "method", "bool byte char short int long half bfloat16 float double"),
    **_named("method", "method", "cfloat cdouble xpu mtia type new new_tensor tolist"),
    **_named("method", "method", "size stride dim ndimension numel nelement is_contiguous"),
    **_named("method", "method", "is_same_size __len__ __getitem__ __setitem__ __invert__"),
    **_named(
        "method",
        "method",
        " ".join(
            f"__{name}__"
            for name in (
                "add radd iadd mul rmul imul sub isub div idiv truediv floordiv ifloordiv mod imod "
                "matmul eq ne lt le gt ge rand ror rxor"
            ).split()
        ),
    ),
}
_NAMES = {op: name for name, op in LISTED.items()}
# The namespaces whose functions have the names that ATen has for them.
_TORCHS = ("torch", "nn", "fft", "linalg", "special", "method")
_TORCH_NAME = re.compile(rf"({'|'.join(_TORCHS)})\.(\w+)|aten\.(\w+)\.(\w+)", re.ASCII)


def name_of(op: Op) -> str:
    return _NAMES.get(op) or f"{op.namespace}.{op.name}"


@functools.lru_cache(maxsize=4096)
def named(name: str) -> Op:
    op = LISTED.get(name) or _of_torch(name)
    if op is None:
        raise FormatError(f"{reprlib.repr(name)} is not one of torch's tensor operators")
    try:
        op.resolve()
    except AttributeError:
        raise FormatError(f"this version of torch has no operator {name!r}") from None
    return op


def _of_torch(name: str) -> Op | None:
    found = _TORCH_NAME.fullmatch(name)
    if found is None:
        return None
    namespace, function, packet, overload = found.groups()
    schemas = torch_compat.aten_schemas(function or packet)
    if any(argument.name == "filename" for schema in schemas for argument in schema.arguments):
        return None
    for schema in schemas:
        touched = [*schema.returns, *(given for given in schema.arguments if given.is_write)]
        is_meant = overload in (None, schema.overload_name or "default")
        if is_meant and any("Tensor" in str(part.type) for part in touched):
            return Op(namespace, function) if function else Op("aten", f"{packet}.{overload}")
    return None
