"""Calls of PyTorch's operators, from the samples in its own test suite, in many variants."""

import itertools
import math
import random
import re
from dataclasses import dataclass, replace

import torch
from ops.programs import PROGRAMS
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

# No two large ones cancel, since the order of a sum would then decide its result.
SPECIAL = [math.nan, math.inf, -math.inf, -0.0, 0.0, 1e30, -3e29, 1e-30, 1e-7, -2e-7]
ORDINARY = [1.0, -1.0, 0.5, -0.5, 2.0, 2.5, 3.0, -3.0, 6.0, -0.1, 21.0, -90.0, 700.0]
# They read uninitialised memory, or need CUDA.
UNDEFINED = re.compile("empty|resize_|jiterator")
# In eager too, they may abort or loop for ever on values that are huge or not finite.
FINITE_ONLY = re.compile(
    r"linalg\.(?!vector_norm)|svd|eig|pinv|^lu|qr|cholesky|lowrank|matrix_exp|ctc_loss|norm\.nuc"
    "|polynomial"
)
MOST_SAMPLES, MOST_ELEMENTS = 60, 50_000

# Random ops come wrapped in a call that seeds them. Here the stream itself is compared.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

OPS = {
    f"{op.name}.{op.variant_test_name}".rstrip("."): op
    for op in (
        *database.op_db,
        *database.foreach_unary_op_db,
        *database.foreach_binary_op_db,
        *database.foreach_pointwise_op_db,
        *database.foreach_reduce_op_db,
        *database.foreach_other_op_db,
        *PROGRAMS,
    )
    if not UNDEFINED.search(op.name)
}


@dataclass(frozen=True)
class Variant:
    dtype: torch.dtype
    # "sampled", "special" (spliced in), or "grid" (each special value meets each other).
    values: str = "sampled"
    # "plain", "gradients", "in place" or "out".
    form: str = "gradients"
    is_strided: bool = False
    is_dynamic: bool = False
    # How many samples an op gets, if Inductor compiles it. Any other op gets one.
    samples: int = 1
    # The share of the ops that the seed chooses for it.
    share: float = 1.0


VARIANTS = {
    "float32": Variant(torch.float32, samples=4),
    "special": Variant(torch.float32, "special", samples=2),
    "grid": Variant(torch.float32, "grid", samples=2),
    "strided": Variant(torch.float32, "special", is_strided=True),
    "in-place": Variant(torch.float32, "special", "in place", samples=2),
    "out": Variant(torch.float32, form="out"),
    "symbolic": Variant(torch.float32, is_dynamic=True, share=0.2),  # It compiles slowly.
    "float64": Variant(torch.float64, "grid", is_strided=True),
    "bfloat16": Variant(torch.bfloat16),
    "float16": Variant(torch.float16, form="plain"),
    "int64": Variant(torch.int64, form="plain", samples=2),
    "int32": Variant(torch.int32, "grid", "plain"),
    "uint8": Variant(torch.uint8, form="plain"),
    "bool": Variant(torch.bool, form="plain"),
}


@dataclass(frozen=True)
class Call:
    label: str
    function: object
    args: tuple
    kwargs: dict
    # For a call with gradients: the tensors that it is differentiated by, and a seed for each
    # result that requires grad.
    leaves: tuple = ()
    seeds: tuple = ()

    def fresh(self):
        """Its arguments for `run`, as copies that share what these share."""
        copies = {}

        def copy(tensor):
            if id(tensor) not in copies:
                copies[id(tensor)] = _copy(tensor).requires_grad_(tensor.requires_grad)
            return copies[id(tensor)]

        parts = self.args, self.kwargs, self.leaves, self.seeds
        return self.function, *tree_map_only(torch.Tensor, copy, parts)


def on_device(call, device):
    """With its strides, and the memory around each tensor."""
    moved = {}

    def move(value):
        if isinstance(value, str | torch.device) and str(value) == "cpu":
            return device
        if torch.is_tensor(value) and id(value) not in moved:
            memory = value.untyped_storage().to(device=torch.device(device))
            layout = value.storage_offset(), value.shape, value.stride()
            tensor = torch.empty(0, dtype=value.dtype, device=device).set_(memory, *layout)
            moved[id(value)] = tensor.requires_grad_(value.requires_grad)
        return moved.get(id(value), value)

    args, kwargs, leaves, seeds = tree_map(move, (call.args, call.kwargs, call.leaves, call.seeds))
    return replace(call, args=args, kwargs=kwargs, leaves=leaves, seeds=seeds)


def run(function, args, kwargs, leaves, seeds):
    result = function(*args, **kwargs)
    if not leaves:
        return result
    parts = result if isinstance(result, (tuple, list)) else [result]
    roots = [part for part in parts if torch.is_tensor(part) and part.requires_grad]
    gradients = torch.autograd.grad(roots, leaves, [s.clone() for s in seeds], allow_unused=True)
    # A view would take its base out of the graph, and that has a history.
    return [part.detach().clone() if torch.is_tensor(part) else part for part in parts], gradients


def calls_of(name, variant_name, seed):
    """All that eager accepts: first one for each set of options, large ones before small."""
    op, variant = OPS[name], VARIANTS[variant_name]
    function = op.inplace_variant if variant.form == "in place" else op.op or op.method_variant
    if function is None or (variant.form == "out" and not op.supports_out):
        return
    if variant.dtype not in op.supported_dtypes("cpu"):
        return
    if FINITE_ONLY.search(name):
        if variant_name in ("special", "grid"):
            return
        variant = replace(variant, values="sampled")
    generator = random.Random(f"{name} {variant_name} {seed}")
    for number, args, kwargs in _ordered(_samples(op, variant.dtype), generator):
        torch.manual_seed(generator.getrandbits(32))
        call = Call(f"{name} [{variant_name}, sample {number}]", function, args, kwargs)
        for candidate in _with_values(call, variant):
            try:
                candidate = _strided(candidate) if variant.is_strided else candidate
                candidate = _in_form(candidate, variant)
                run(*candidate.fresh())
            except Exception:
                continue
            yield candidate
            break


def _samples(op, dtype):
    is_foreach = op.name.startswith("_foreach")
    options = {"num_input_tensors": [2], "allow_higher_dtype_scalars": True} if is_foreach else {}
    found = itertools.islice(op.sample_inputs("cpu", dtype, **options), MOST_SAMPLES)
    for number, sample in enumerate(found):
        args, kwargs = (sample.input, *sample.args), dict(sample.kwargs)
        if all(_is_dense(one) and one.numel() <= MOST_ELEMENTS for one in _tensors(args, kwargs)):
            yield number, args, kwargs


def _ordered(samples, generator):
    """Loops on vectors need some length, so the order favours that."""
    groups = {}
    for sample in samples:
        options = tree_map_only(torch.Tensor, lambda _: "tensor", sample[1:])
        groups.setdefault(repr(options), []).append(sample)

    def rank(sample):
        size = sum(tensor.numel() for tensor in _tensors(sample[1][0]))
        return -min(size, 20) * (1 + generator.random())

    ranked = [sorted(group, key=rank) for group in groups.values()]
    ranked.sort(key=lambda group: rank(group[0]))
    return [one for turn in itertools.zip_longest(*ranked) for one in turn if one is not None]


def _with_values(call, variant):
    if variant.values == "sampled":
        yield call
        return
    if variant.values == "grid":
        # Eager refuses some values, such as a zero divisor, or a probability past one.
        every = _grid_values(variant.dtype)
        for values in every, every[every > 0], every[(every >= 0) & (every <= 1)]:
            yield _on_grid(call, values)
    if variant.values == "special" or variant.dtype is not torch.float32:  # No grid may fit.
        yield _mapped(call, _spliced)


def _spliced(tensor):
    if not tensor.is_floating_point() or tensor.numel() < 2:
        return tensor
    flat = tensor.flatten().clone()
    count = min(len(SPECIAL), 1 + len(flat) // 8)
    values = torch.tensor(SPECIAL)[torch.randperm(len(SPECIAL))[:count]]
    flat[torch.randperm(len(flat))[:count]] = values.to(flat.dtype)
    return flat.view(tensor.shape)


def _grid_values(dtype):
    if dtype.is_floating_point:
        return torch.tensor(SPECIAL + ORDINARY, dtype=dtype)
    # Not the least integer: eager traps when that is divided by -1.
    top = torch.iinfo(dtype).max
    return torch.tensor([*range(-7, 10), 31, 33, 50_000, top // 3, top, -top], dtype=dtype)


def _on_grid(call, values):
    count = len(values)
    layouts = [values.repeat(count, 1), values[:, None].repeat(1, count)]
    layouts.append(torch.stack([values.roll(3 * row) for row in range(count)]))
    grids = itertools.cycle(layouts)
    return _mapped(call, lambda one: next(grids).clone() if one.dtype == values.dtype else one)


def _strided(call):
    """With its dimensions in reverse order in memory, and every other time with gaps too."""
    gaps = itertools.cycle(torch.randperm(2).tolist())

    def scatter(tensor):
        backwards = tuple(reversed(range(tensor.dim())))
        memory = tensor.new_zeros(*tensor.shape[::-1], 1 + next(gaps))
        return memory[..., -1].permute(backwards).copy_(tensor)

    return _mapped(call, scatter)


def _in_form(call, variant):
    if variant.form == "out":
        result = run(*call.fresh())
        out = tree_map_only(torch.Tensor, torch.ones_like, result)
        return replace(call, kwargs=call.kwargs | {"out": out})
    if variant.form != "gradients":
        return call
    try:
        return _with_gradients(call)
    except Exception:
        return call


def _with_gradients(call):
    """By its leading floats: an op may refuse the later ones, such as running statistics."""
    plain, call = call, _mapped(call, _copy)
    leaves = []
    for tensor in _tensors(call.args, call.kwargs):
        if tensor.is_floating_point():
            leaves.append(tensor.requires_grad_())
            try:
                call.function(*call.fresh()[1], **call.fresh()[2])
            except Exception:
                leaves.pop().requires_grad_(False)
    _, args, kwargs, _, _ = call.fresh()
    roots = [one for one in _tensors(call.function(*args, **kwargs)) if one.requires_grad]
    seeds = tuple(torch.randn(root.shape, dtype=root.dtype) for root in roots)
    differentiated = replace(call, leaves=tuple(leaves), seeds=seeds)
    return differentiated if roots and run(*differentiated.fresh()) else plain


def _mapped(call, change):
    args, kwargs = tree_map_only(torch.Tensor, change, (call.args, call.kwargs))
    return replace(call, args=args, kwargs=kwargs)


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if torch.is_tensor(leaf)]


def _is_dense(tensor):
    return tensor.layout is torch.strided and not (tensor.is_conj() or tensor.is_neg())


def _copy(tensor):
    """With the same strides, and the memory around it."""
    memory = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
