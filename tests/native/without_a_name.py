"""`python without_a_name.py SCRATCH_FOLDER PATH...` runs programs in a torch that lacks each name.

Torch's own Python needs most of them, and would not in a release that had dropped one. So the name
is put back once magpy_nb has been imported. Each name gets a process, and a line of JSON.
"""

import contextlib
import functools
import gc
import json
import os
import sys
import traceback

import torch
import torch._dynamo  # An optimiser would import it, in each child.
import torch.fx.experimental.symbolic_shapes

PROGRAMS = {
    "inference": """
        class Twice(torch.autograd.Function):
            forward = staticmethod(lambda context, t: t * 2)
        net = nn.Linear(4, 4)
        @torch.no_grad()
        def run(): return Twice.apply(net(x).t_()).softmax(0)
    """,
    "training": """
        w = nn.Parameter(x + 1)
        w.grad = x * 0
        _optimiser = torch.optim.SGD([w], lr=0.1)
        def run():
            _optimiser.zero_grad()
            loss = (w * x).sin().sum()
            loss.backward()
            _optimiser.step()
            return loss
    """,
    "history": """
        w = nn.Parameter(x + 1)
        def run(): return (w * x).sin()
    """,
}


@contextlib.contextmanager
def hidden(path):
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, torch)
    if not hasattr(owner, name):
        yield
        return
    classes = owner.__mro__ if isinstance(owner, type) else ()
    places = {id(place): place for place in (owner, *classes, *type(owner).__mro__)}.values()
    holders = [place for place in places if name in getattr(place, "__dict__", ())]
    taken = [(holder, namespace_of(holder).pop(name)) for holder in holders]
    # Operators are looked up again when they are missed.
    is_lazy = hasattr(type(owner), "__getattr__")
    with contextlib.ExitStack() as stack:
        if is_lazy:
            look_up = type(owner).__getattr__
            stack.callback(setattr, type(owner), "__getattr__", look_up)
            type(owner).__getattr__ = lambda one, key: (
                object.__getattribute__(one, key) if key == name else look_up(one, key)
            )
        sys._clear_type_cache()
        assert not hasattr(owner, name)
        yield
    for holder, value in taken:
        namespace_of(holder)[name] = value
    sys._clear_type_cache()


def namespace_of(holder):
    """A native class can be changed only through the dict behind its proxy."""
    return gc.get_referents(vars(holder))[0] if isinstance(holder, type) else vars(holder)


def try_without(path):
    with hidden(path):
        import magpy_nb
        import magpy_nb.capture.models.catalogue
    from harness import Pair, counts

    from magpy_nb import torch_compat

    outcome = {"features": []}
    for name, feature in vars(torch_compat).items():
        if isinstance(feature, torch_compat.Feature) and feature.missing:
            outcome["features"].append(name)
    for name, source in PROGRAMS.items():
        magpy_nb.reset()
        # Inductor is chosen only where it has to decline, since it takes seconds to compile.
        needs = {"INDUCTOR", "HISTORY"} if name == "history" else {"INDUCTOR"}
        Pair(source, "inductor" if needs & set(outcome["features"]) else "eager").run()
        log = magpy_nb.stats()._log
        causes = [*log.breaks, *(r.gave_up for r in log.regions), *(g.cause for g in log.graphs)]
        outcome[name] = counts() | {"reasons": [cause.message for cause in causes if cause]}
    return outcome


if __name__ == "__main__":
    torch.set_num_threads(1)
    gc.freeze()
    sys.pycache_prefix, *paths = sys.argv[1:]
    sys.dont_write_bytecode = False  # Or each child would compile the package again.
    for path in paths:
        if not os.fork():
            try:
                outcome = try_without(path)
            except BaseException:
                outcome = {"error": traceback.format_exc()}
            print(json.dumps({"path": path, **outcome}), flush=True)
            os._exit(0)
        os.wait()
