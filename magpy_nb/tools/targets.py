"""What the user has named: `package.module:name`, `file.py:name` or a notebook's variable.

A `Target` is made in the process that asked, and loaded in the subprocess that runs it. Both steps
raise `BadInput` if the name leads nowhere.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from magpy_nb.backends.choice import BUILT_IN
from magpy_nb.tools.command import BadInput, as_bad_input

FORMS = "package.module:name, file.py:name or a notebook's variable"


@dataclass(frozen=True)
class Target:
    """Its `repr` is source, for a script."""

    name: str  # as the user wrote it
    # Files and modules are looked for here too.
    folder: str
    # A variable's value. A notebook's classes and functions are in it, with the globals they use.
    pickled: bytes = b""

    def load(self) -> Any:
        """A file is run anew each time."""
        with as_bad_input(functools.partial(BadInput, self.name), "it can't be loaded"):
            if self.pickled:
                if self.folder not in sys.path:  # It may refer to a module beside the notebook.
                    sys.path.append(self.folder)
                return pickle.loads(self.pickled)
            source, _, attributes = self.name.rpartition(":")
            module = _load_module(self.name, source.strip(), Path(self.folder))
            return functools.reduce(getattr, attributes.strip().split("."), module)

    def load_function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = self.load()
        if not callable(function):
            raise BadInput(self.name, f"it is {type(function).__name__}, not a function")
        return function


def target_named(
    name: str,
    variables: Mapping[str, Any],
    folder: Path,
    unwrap: Callable[[Any], Any] = lambda value: value,
) -> Target:
    """`unwrap` is applied to a variable, and to each attribute that is taken from it."""
    if ":" in name:
        return Target(name, str(folder))
    first, *attributes = name.strip().split(".")
    if first not in variables:
        raise BadInput(name, f"there is no variable {first!r}; give {FORMS}")
    with as_bad_input(functools.partial(BadInput, name), "it can't be loaded"):
        value = unwrap(variables[first])
        for attribute in attributes:
            value = unwrap(getattr(value, attribute))
    with as_bad_input(functools.partial(BadInput, name), "it can't be sent to another process"):
        return Target(name, str(folder), cloudpickle.dumps(value))


def backend_named(name: str, variables: Mapping[str, Any], folder: Path) -> str | Target:
    """In the order of `%%magpy --backend`: our names, variables, and then registered names."""
    value = None if name in BUILT_IN else variables.get(name)
    if isinstance(value, str):
        return value
    is_path = ":" in name or ("." in name and name.partition(".")[0] in variables)
    return target_named(name, variables, folder) if callable(value) or is_path else name


def _load_module(name: str, source: str, folder: Path) -> types.ModuleType:
    if not source.endswith(".py"):
        with _on_the_path(folder):
            return importlib.import_module(source)
    path = folder / Path(source.replace("\\", "/")).expanduser()
    if not path.is_file():
        raise BadInput(name, f"there is no file {path}")
    # Under its own name, a file called random.py would take that module's place.
    module = types.ModuleType(f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    with _on_the_path(path.parent):
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


@contextlib.contextmanager
def _on_the_path(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            sys.path.remove(str(folder))
