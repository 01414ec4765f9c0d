"""Writes chains of tensor ops from `chains.txt`, many to a function, since a compile is slow."""

import random
import re
import textwrap
import warnings
from typing import NamedTuple

import torch
from harness import define
from property.programs import forms_in

STEPS = forms_in("chains.txt")
LENGTH = 6
DTYPES = [torch.float32] * 4 + [torch.float64, torch.bfloat16, torch.float16, torch.int64]
# Both shorter and longer than a vector, and with a remainder.
COLUMNS = (3, 8, 19)
NUMBERS = ("-2", "-0.1", "0.5", "1", "3")
SPECIAL = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1, 1, -1, 1e-4, 60, -60])
INPUTS = "x, y, row, column, weight, state, picks"


class Chain(NamedTuple):
    dtype: torch.dtype
    columns: int
    is_transposed: bool
    lines: tuple[str, ...]

    def inputs(self, rows, seed, is_special=False):
        generator, columns = torch.Generator().manual_seed(seed), self.columns

        def tensor(*shape, has_gradient=True):
            values = torch.randn(shape, generator=generator) * 2
            if is_special and self.dtype.is_floating_point:
                special = SPECIAL[torch.randint(len(SPECIAL), shape, generator=generator)]
                values = special.where(torch.rand(shape, generator=generator) < 0.08, values)
            return values.to(self.dtype).requires_grad_(has_gradient & self.dtype.is_floating_point)

        x = tensor(rows, columns)
        y = tensor(columns, rows).t() if self.is_transposed else tensor(rows, columns)
        y = y.detach().requires_grad_(x.requires_grad)
        others = tensor(columns), tensor(rows, 1), tensor(columns, columns)
        state = tensor(rows, columns, has_gradient=False)
        return x, y, *others, state, torch.tensor([2, 0, 2, 1])

    def source(self, name, keeps_history):
        """It returns its last and its middle value, with their history or their gradients."""
        last, middle = f"v{len(self.lines) - 1}", f"v{len(self.lines) // 2}"
        results = f"[{last} * 1, {middle} * 1]"
        ending = (
            f"return {results}"
            if keeps_history
            else f"return gradients({results}, [x, y, row, column, weight])"
        )
        body = textwrap.indent("\n".join([*self.lines, ending]), "    ")
        return f"def {name}({INPUTS}):\n{body}\n"


GRADIENTS = """
def gradients(results, leaves):
    tracked = [one for one in results if one.requires_grad]
    found = []
    if tracked:
        seeds = [one.detach().nan_to_num(1, 1, 1).cos() for one in tracked]
        found = torch.autograd.grad(tracked, leaves, seeds, allow_unused=True)
    return [one.detach() for one in (*results, *found) if one is not None]
"""


def chain(seed, row_counts, keeps_history):
    """One that eager runs, forward and backward, with each of these numbers of rows."""
    draw = random.Random(seed)
    made = Chain(draw.choice(DTYPES), draw.choice(COLUMNS), draw.random() < 0.5, ())
    # Inductor is not given a history that has writes through views.
    kinds = [kind for kind in STEPS if not (keeps_history and kind == "writes")]
    while len(made.lines) < LENGTH:
        step = _step(draw, draw.choice(STEPS[draw.choice(kinds)]), len(made.lines))
        longer = made._replace(lines=(*made.lines, step))
        if all(_runs(longer, rows) for rows in row_counts):
            made = longer
    return made


def _step(draw, form, number):
    values = ["x", "y", *(f"v{earlier}" for earlier in range(number))]
    names = {"a": values[-1], "b": draw.choice(values), "c": draw.choice(values)}
    names |= {"v": f"v{number}", "dim": draw.choice("01")}
    form = re.sub(r"(?<! )\|", "\n", form) if "$v" in form else f"$v = {form}"
    return re.sub(r"\$(\w+)", lambda hole: names.get(hole[1]) or draw.choice(NUMBERS), form)


def _runs(candidate, rows):
    function = define(GRADIENTS + candidate.source("run", keeps_history=False))["run"]
    try:
        with warnings.catch_warnings(action="error"):
            function(*candidate.inputs(rows, seed=0))
    except (RuntimeError, IndexError, ValueError, TypeError, UserWarning):
        return False
    return True


def program(chains, keeps_history):
    """Its `run` takes the inputs of each chain, and returns the results of each."""
    sources = [one.source(f"chain_{at}", keeps_history) for at, one in enumerate(chains)]
    calls = "".join(f"chain_{at}(*inputs[{at}]), " for at in range(len(chains)))
    return "\n".join([GRADIENTS, *sources, f"def run(inputs):\n    return [{calls}]\n"])
