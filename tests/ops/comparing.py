"""Whether a call's results are eager's, up to rounding."""

import torch
from ops.samples import run
from torch.utils._pytree import tree_leaves, tree_map_only

# Of a value, and a tenth of it of the values around it.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def outcome(runner, calls):
    """For each call: its results, and what has become of its operands."""
    arguments = [call.fresh() for call in calls]
    torch.manual_seed(0)
    results = runner(arguments)
    return [tree_leaves((one, given[1:3])) for one, given in zip(results, arguments, strict=True)]


def run_all(arguments):
    return [run(*given) for given in arguments]


def difference(call, want, got):
    if len(want) != len(got):
        return "another structure"
    for position, (a, b) in enumerate(zip(want, got, strict=True)):
        if not (torch.is_tensor(a) and torch.is_tensor(b)):
            if a is not b and repr(a) != repr(b):
                return f"result {position} is {b!r}, not {a!r}"
        elif (a.dtype, a.shape) != (b.dtype, b.shape):
            return f"result {position} is {b.dtype} {list(b.shape)}, not {a.dtype} {list(a.shape)}"
        else:
            a, b = _real(a), _real(b)
            is_wrong = _is_far(a, b)
            if is_wrong.any():
                is_wrong &= ~_is_as_near(_precise(call, position), a, b)
            if is_wrong.any() and a.dtype is torch.float64:
                is_wrong &= ~_is_noise(call, position, a, b)
            if is_wrong.any():
                values = f"{b[is_wrong][:3].tolist()}, not {a[is_wrong][:3].tolist()}"
                places = is_wrong.nonzero()[:3].tolist()
                return f"result {position} has {is_wrong.sum()} wrong, at {places}: {values}"
    return ""


def _real(tensor):
    tensor = tensor.detach().to_dense().resolve_conj()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _is_far(want, got):
    if want.dtype not in TOLERANCES:
        return want != got
    tolerance = TOLERANCES[want.dtype]
    want, got = want.double(), got.double()
    sizes = want[want.isfinite() & (want != 0)].abs()
    usual = float(sizes.median()) if len(sizes) else 1.0
    return ~torch.isclose(got, want, tolerance, tolerance / 10 * max(usual, 1e-30), equal_nan=True)


def _precise(call, position):
    """The same result of the call in float64, if eager can make it."""

    def widened(arguments):
        copies = {}

        def widen(tensor):
            if not tensor.is_floating_point():
                return tensor
            wide = tensor.detach().double().requires_grad_(tensor.requires_grad)
            return copies.setdefault(id(tensor), wide)

        arguments[:] = tree_map_only(torch.Tensor, widen, arguments)
        return run_all(arguments)

    try:
        return _real(outcome(widened, [call])[0][position]).double()
    except Exception:
        return None


def _is_as_near(precise, want, got):
    """Where terms cancel, eager's own result is off. Ours may be as far off as eager's are."""
    if precise is None or precise.shape != want.shape or want.dtype not in TOLERANCES:
        return torch.zeros_like(want, dtype=torch.bool)
    eagers, ours = ((one.double() - precise).abs().nan_to_num(0, 0) for one in (want, got))
    alike = want.abs() <= 8 * want.abs().nan_to_num(0, 0).median().clamp_min(1)
    usual = eagers[alike].max() if alike.any() else 0
    return want.isfinite() & got.isfinite() & precise.isfinite() & (ours <= 4 * eagers + 2 * usual)


def _is_noise(call, position, want, got):
    """No type is wider than float64. A last bit of the inputs shows where eager's is all error."""

    def nudged(tensor):
        if tensor.dtype is torch.float64:
            bits = torch.randint(-1, 2, tensor.shape, generator=generator)
            tensor.data.mul_(1 + bits.double() * torch.finfo(torch.float64).eps)

    generator = torch.Generator().manual_seed(0)
    try:
        moved = outcome(
            lambda given: (tree_map_only(torch.Tensor, nudged, given[0][1:3]), run_all(given))[1],
            [call],
        )
    except RuntimeError:
        return torch.zeros_like(want, dtype=torch.bool)
    spread = (_real(moved[0][position]) - want).abs()
    # A jump, as of `floor` at a whole number, is no noise.
    return (spread < 1e-11) & ((got - want).abs() <= 16 * spread)
