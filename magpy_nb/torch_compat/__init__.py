"""The boundary around torch: every private name of torch's that we use is found here.

Torch may drop any of them in any release, so each is optional:

    bump_versions = find("_C._increment_version", INDUCTOR)

gives torch's own native, with nothing in between, or else a `Missing` stand-in. That is false, and
raises `MissingError` when it is called. The name also counts against each `Feature` that is listed.
Code calls `INDUCTOR.require()` before it relies on the feature, at a point where it can still do
without. A `MissingError` is a planned give-up, which the statistics show as `Reason.MISSING`.

Nothing here imports the rest of the package, but for `interrupts` and `_C`.
"""

# ruff: noqa: F403
from magpy_nb.torch_compat.autograd import *
from magpy_nb.torch_compat.backends import *
from magpy_nb.torch_compat.cuda_graphs import *
from magpy_nb.torch_compat.hooks import *
from magpy_nb.torch_compat.lookup import *
from magpy_nb.torch_compat.modelled import *
from magpy_nb.torch_compat.modes import *
from magpy_nb.torch_compat.operators import *
from magpy_nb.torch_compat.tensors import *
from magpy_nb.torch_compat.traits import *
