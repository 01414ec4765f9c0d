"""Where an op may be given a number that changes from one replay to the next.

Such numbers enter a graph in two vectors, of floats and of integers, which its first nodes turn
back into Python numbers. Anywhere else, a number has to be a constant.
"""

from __future__ import annotations

from magpy_nb.ir.graph import Op

_OPERANDS = (0, 1, "other")
_SCALED = (*_OPERANDS, "alpha")
# For each family of ops, the positions and the keywords. A method's tensor is at position 0.
_PLACES: dict[str, tuple[int | str, ...]] = {
    **dict.fromkeys("mul div truediv lt le gt ge eq ne maximum minimum".split(), _OPERANDS),
    "add": _SCALED,
    "sub": _SCALED,
    "pow": (0, 1, "exponent"),
    "addcmul": (3, "value", "scalars"),
    "addcdiv": (3, "value", "scalars"),
    "lerp": (2, "weight"),
    "clamp": (1, 2, "min", "max"),
    "clamp_min": (1, "min"),
    "clamp_max": (1, "max"),
    "where": (1, 2),
    "fill": (1, "value"),
    "masked_fill": (2, "value"),
    "full": (1, "fill_value"),
    "full_like": (1, "fill_value"),
    "tensor": (0,),
    **{f"_fused_{name}": ("lr",) for name in ("sgd", "adam", "adamw", "adagrad")},
}
_IN_PLACE = {f"i{name}": name for name in ("add", "sub", "mul", "truediv", "pow")}


def family(op: Op) -> str:
    """The same for an op's operator, method, in-place and `_foreach` forms."""
    name = op.name.removeprefix("_foreach_").removesuffix("_")
    return _IN_PLACE.get(name, name) if op.namespace == "operator" else name


def is_in_place(op: Op) -> bool:
    return op.name in _IN_PLACE if op.namespace == "operator" else op.name.endswith("_")


def takes_number(op: Op, place: int | str) -> bool:
    return place in _PLACES.get(family(op), ())
