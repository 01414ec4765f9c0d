"""Imports every module that has models, so that they are registered."""

# ruff: noqa: F401
from magpy_nb.capture.models.python import (
    caches,
    combinations,
    contexts,
    copies,
    deques,
    interpreter,
    iterators,
    logs,
    mappings,
    objects,
    printing,
    randomness,
    references,
    sequences,
    values,
    warning,
)
from magpy_nb.capture.models.torch import (
    addresses,
    autograd,
    checkpoints,
    conversions,
    devices,
    functions,
    legacy,
    library,
    modes,
    parameters,
    reshaping,
    transforms,
)
from magpy_nb.capture.natives import arrays, texts
