"""Imports every module that has models, so that they are registered."""

# ruff: noqa: F401
from magpy_nb.capture.natives import (
    addresses,
    arrays,
    autograd,
    caches,
    combinations,
    contexts,
    conversions,
    copies,
    devices,
    functions,
    iterators,
    legacy,
    library,
    mappings,
    modes,
    objects,
    parameters,
    printing,
    references,
    reshaping,
    sequences,
    texts,
    values,
    warning,
)
