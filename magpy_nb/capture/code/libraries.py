"""Which code the monitor looks into, decided by the library that it belongs to."""

from __future__ import annotations

import enum
import os
import sys
from functools import lru_cache
from pathlib import PurePath


class Treatment(enum.IntEnum):
    """The native hook knows these by number."""

    REGION = 0  # traced, and a region when it is called from plain Python
    INLINE = 1  # traced, but too small or too general to be a region itself
    PASS = 2  # a residual call, whose callees may be regions
    SEALED = 3  # a residual call, with the hook off
    INTERNAL = 4  # sealed, and hidden from the monitor and from tracebacks


class Library(enum.Enum):
    TENSORS = enum.auto()  # torch, and whatever makes code or objects from text and bytes
    STANDARD = enum.auto()
    SEALED = enum.auto()
    OTHER = enum.auto()  # the user's own code, too


_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_PACKAGE_FOLDERS = "site-packages", "dist-packages"
_PACKAGE = str(PurePath(__file__).parents[2]) + os.sep

# The rest of the standard library is sealed.
_STANDARD = {
    **dict.fromkeys(
        (
            "_collections_abc abc annotationlib collections contextlib copy copyreg dataclasses "
            "enum functools inspect numbers operator types typing weakref"
        ).split(),
        Treatment.INLINE,
    ),
    "timeit": Treatment.PASS,
}

# The longest matching prefix wins. Any other library is treated like the user's own code.
_LIBRARIES = {
    **dict.fromkeys(
        (
            "IPython PIL _pytest comm debugpy huggingface_hub ipykernel ipywidgets "
            "jupyter_client matplotlib matplotlib_inline numpy pandas plotly pyarrow requests "
            "scipy seaborn sklearn sympy tornado tqdm traitlets triton zmq"
        ).split(),
        Treatment.SEALED,
    ),
    "IPython.core.interactiveshell": Treatment.PASS,
    "IPython.core.magic": Treatment.PASS,
    "IPython.core.magics.execution": Treatment.PASS,
    "huggingface_hub.dataclasses": Treatment.INLINE,  # checks each assignment to a model's config
    "torch": Treatment.INLINE,
    "torch.nn.modules": Treatment.REGION,
    **{
        f"torch.{name}": Treatment.SEALED
        for name in (
            "_dynamo _export _functorch _higher_order_ops _inductor _subclasses _tensor_str "
            "distributed.distributed_c10d export fx.experimental "
            "fx.interpreter hub onnx profiler serialization utils.checkpoint "
            "utils.data"
        ).split()
    },
    **{
        f"torch._functorch.{name}": Treatment.INLINE
        for name in "apis eager_transforms functional_call pytree_hacks vmap".split()
    },
}

_WAYS_TO_TENSORS = frozenset(
    "torch magpy_nb timeit importlib runpy pickle _pickle cloudpickle dill joblib shelve".split()
)

# What `magpy_nb.compile` returns is traced through when one region calls another.
_OWN = {"api": Treatment.INLINE, "wrappers": Treatment.INLINE, "runtime.entry": Treatment.INLINE}

# They are traced into, but what they call when they run as plain Python is no region.
_SEALED_UNLESS_TRACED = {
    name: os.path.join("torch", *path.split("/"))
    for path, names in {
        "utils/checkpoint.py": "checkpoint _checkpoint_impl",
        "_functorch/vmap.py": "vmap_impl restore_vmap.<locals>.inner",
        "_functorch/eager_transforms.py": "grad_and_value_impl _vjp_with_argnums "
        "_jvp_with_argnums linearize functionalize.<locals>.wrapped",
    }.items()
    for name in names.split()
}

# Small functions of sealed modules, which code that is traced calls on its way.
_LOOKED_INTO = {
    os.path.join(*path.split("/")): frozenset(names.split())
    for path, names in {
        "logging/__init__.py": "getLogger Logger.isEnabledFor Logger.getEffectiveLevel "
        "Manager.disable LoggerAdapter.isEnabledFor "
        + " ".join(
            owner + level
            for owner in ("", "Logger.", "LoggerAdapter.")
            for level in ("debug", "info", "warning", "error", "log")
        ),
        "threading.py": "current_thread main_thread",
        "torch/utils/checkpoint.py": "checkpoint _checkpoint_impl checkpoint_sequential "
        "checkpoint_sequential.<locals>.run_function "
        "checkpoint_sequential.<locals>.run_function.<locals>.forward",
        "torch/utils/data/dataloader.py": "DataLoader.__len__ DataLoader._index_sampler "
        "DataLoader._auto_collation",
        "torch/utils/data/dataset.py": "TensorDataset.__len__ Subset.__len__",
        "torch/utils/data/sampler.py": "BatchSampler.__len__ SequentialSampler.__len__ "
        "RandomSampler.__len__ RandomSampler.num_samples",
        "<frozen os>": "getenv _Environ.__getitem__ _createenviron.<locals>.encode "
        "_createenviron.<locals>.decode _create_environ_mapping.<locals>.encode "
        "_create_environ_mapping.<locals>.decode",
        "torch/_dynamo/decorators.py": "graph_break",
        "torch/_dynamo/eval_frame.py": "DisableContext.__call__.<locals>._fn _callback_from_stance "
        "_maybe_set_eval_frame",
        "torch/_dynamo/mutation_guard.py": "install_generation_tagging_init.<locals>.patched_init "
        "install_generation_tagging_init.<locals>.patched_setstate",
        "torch/_functorch/utils.py": "unwrap_dead_wrappers unwrap_dead_wrappers.<locals>.<genexpr>",
        "torch/distributed/distributed_c10d.py": "is_initialized _WorldMeta.WORLD "
        "_World.default_pg",
        "torch/fx/experimental/symbolic_shapes.py": "expect_true sym_eq is_nested_int "
        "guard_or_false guard_or_true _guard_or guard_size_oblivious",
        "torch/onnx/__init__.py": "is_in_onnx_export",
        "_globals.py": "_InternalGlobals.in_onnx_export",
    }.items()
}

# Once TorchDynamo has run, it notes each new module. Only a note made under it has any effect.
_BOOKKEEPING = (
    "GenerationTracker.tag",
    "_GenerationTracker.tag",
    "ExactWeakKeyDictionary.__setitem__.<locals>.<lambda>",
)

# Worth a region when they are called from plain Python. What they call keeps its loops unrolled.
_TORCHS_REGIONS = (
    "Optimizer.profile_hook_step.<locals>.wrapper",
    "_no_grad.<locals>._no_grad_wrapper",
)


def treatment_of_function(filename: str, name: str) -> Treatment:
    treatment = treatment_of(filename)
    if treatment is Treatment.INLINE and name in _TORCHS_REGIONS:
        return Treatment.REGION
    if is_bookkeeping(filename, name):
        return Treatment.INTERNAL
    if treatment is Treatment.SEALED:
        for path, names in _LOOKED_INTO.items():
            if name in names and filename.endswith(path):
                return Treatment.INLINE
    return treatment


def is_sealed_unless_traced(filename: str, name: str) -> bool:
    return name in _SEALED_UNLESS_TRACED and filename.endswith(_SEALED_UNLESS_TRACED[name])


def is_bookkeeping(filename: str, name: str) -> bool:
    """Whether the function returns None, and a replay may leave it out."""
    return name in _BOOKKEEPING and treatment_of(filename) is Treatment.SEALED


@lru_cache(maxsize=4096)
def treatment_of(filename: str) -> Treatment:
    if filename.startswith(_PACKAGE):
        return _match(_OWN, _module_name(filename[len(_PACKAGE) :]), Treatment.INTERNAL)
    if filename.startswith("<frozen "):
        return _match(_STANDARD, filename[len("<frozen ") : -1], Treatment.SEALED)
    for folder in _PACKAGE_FOLDERS:
        _, found, inside = filename.rpartition(folder + os.sep)
        if found:
            return _match(_LIBRARIES, _module_name(inside), Treatment.REGION)
    if filename.startswith(_STANDARD_LIBRARY):
        return _match(_STANDARD, _module_name(filename[len(_STANDARD_LIBRARY) :]), Treatment.SEALED)
    return Treatment.REGION


@lru_cache(maxsize=4096)
@lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    """Whether a message may point here: neither torch, the standard library nor us."""
    in_torch = f"{os.sep}torch{os.sep}" in filename
    return treatment_of(filename) is Treatment.REGION and not in_torch and filename != "<string>"


def library_of(module: object) -> Library:
    """By the module's name."""
    root = module.partition(".")[0] if type(module) is str else ""
    if root in _WAYS_TO_TENSORS:
        return Library.TENSORS
    if root in sys.stdlib_module_names:
        return Library.STANDARD
    return Library.SEALED if _LIBRARIES.get(root) is Treatment.SEALED else Library.OTHER


def is_installed(filename: str) -> bool:
    return any(folder + os.sep in filename for folder in _PACKAGE_FOLDERS)


def _module_name(path: str) -> str:
    return path.removesuffix(".py").replace(os.sep, ".")


def _match(table: dict[str, Treatment], module: str, default: Treatment) -> Treatment:
    while module and module not in table:
        module = module.rpartition(".")[0]
    return table.get(module, default)
