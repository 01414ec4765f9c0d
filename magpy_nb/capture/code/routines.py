"""Code, identified by its content.

A re-run cell and a redefined function are new code objects with the same `Routine`, so they find
the same records. File names and line numbers stay with each code object's `Site`.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from functools import cached_property
from time import perf_counter
from types import CodeType
from typing import Any, ClassVar, NamedTuple

from magpy_nb import _C, collector
from magpy_nb.capture.code.bytecode.listing import Listing, may_loop, slot_names
from magpy_nb.capture.code.bytecode.probes import Layout, lay_out, reused_for
from magpy_nb.capture.code.bytecode.rewrites import SUSPENDS
from magpy_nb.capture.code.libraries import (
    Treatment,
    is_sealed_unless_traced,
    treatment_of_function,
)

# The bit that options add if the account rules them. The native hook knows it.
ACCOUNTED = 4
ALL_OPTION_BITS = 3 | ACCOUNTED


class Parameters(NamedTuple):
    names: tuple[str, ...]  # the positional ones, and then those that only a keyword gives
    positional: int
    by_keyword: dict[str, int]
    takes_more: bool
    takes_more_keywords: bool


class Routine:
    def __init__(self, code: CodeType, treatment: Treatment, digest: int) -> None:
        self._code = code.replace()  # The original's site refers to this, unseen by the collector.
        self.treatment = treatment
        self.digest = digest  # of its content
        self.can_suspend = bool(code.co_flags & SUSPENDS)
        self.may_loop = may_loop(code)
        self.is_cell = _is_top_level(code)
        self.entry = _C.Probe()
        self.entry.active = ALL_OPTION_BITS
        self.sites: weakref.WeakSet[Site] = weakref.WeakSet()
        self._layouts: dict[bool, tuple[object, Layout]] = {}
        collector.leave_out(self, self.sites)

    @cached_property
    def listing(self) -> Listing:
        return Listing(self._code)

    @cached_property
    def slot_names(self) -> tuple[str, ...]:
        return slot_names(self._code)

    @cached_property
    def first_free_slot(self) -> int:
        return len(self.slot_names) - len(self._code.co_freevars)

    @cached_property
    def first_cells(self) -> list[int]:
        """The slots that hold a new cell from the start."""
        slots = map(self.slot_names.index, self._code.co_cellvars)
        return [slot for slot in slots if slot not in self.listing.late_cells]

    @cached_property
    def parameters(self) -> Parameters:
        code = self._code
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        by_keyword = {name: at for at, name in enumerate(names) if at >= code.co_posonlyargcount}
        more = (bool(code.co_flags & flag) for flag in (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS))
        return Parameters(names, code.co_argcount, by_keyword, *more)

    @cached_property
    def has_loop_probes(self) -> bool:
        is_region = not self.can_suspend and self.treatment is Treatment.REGION
        return is_region and self.may_loop and bool(self.listing.loops)

    @property
    def has_own_loop(self) -> bool:
        """One that is no comprehension."""
        return self.has_loop_probes and not all(one.is_comprehension for one in self.listing.loops)

    @cached_property
    def probes(self) -> dict[int, _C.Probe]:
        """At first, one at the start of each loop's body, and an inactive one at each exit.

        After turns that ran as plain Python, the one at the exit brings the hook back.
        """
        if not self.has_loop_probes:
            return {}
        loops = self.listing.loops
        probes = {at: self._new_probe(at) for loop in loops for at in self.listing.exits(loop)}
        for loop in loops:
            probe = probes[loop.body] = self._new_probe(loop.body)
            probe.is_loop, probe.active = True, ALL_OPTION_BITS
            probe.header, probe.last = loop.header, loop.last
        return probes

    def add_probe(self, index: int) -> _C.Probe:
        if index not in self.probes:
            self.probes[index] = self._new_probe(index)
            self._lay_out_again()
        return self.probes[index]

    def layout_for(self, code: CodeType, with_probes: bool) -> Layout:
        """Making one takes longer than a short cell runs, so the latest is used again."""
        probes = [*self.probes.values()] if with_probes else []
        known = self._layouts.get(with_probes)
        if known is not None and known[0] == (code.co_linetable, probes):
            return reused_for(known[1], code)
        layout = lay_out(code, self.listing, probes)
        self._layouts[with_probes] = (code.co_linetable, probes), reused_for(layout, self._code)
        return layout

    def reset(self) -> None:
        self.entry.active = ALL_OPTION_BITS
        self.entry.sleep(0)
        if vars(self).pop("probes", None):
            self._lay_out_again()

    def _new_probe(self, index: int) -> _C.Probe:
        probe = _C.Probe()
        probe.index, probe.depth = index, self.listing.instructions[index].depth
        return probe

    def _lay_out_again(self) -> None:
        for site in self.sites:
            site.layout = None


class Site(_C.Site):
    # The session sets this, to be told the seconds that a layout has taken.
    charge: ClassVar[Callable[[float], None]] = lambda seconds: None

    routine: Routine
    lines: list[int | None] | None = None  # for each code unit, once they are asked for

    def make_layout(self, code: CodeType) -> Layout:
        return self._lay_out(code, with_probes=True)

    def make_bare_layout(self, code: CodeType) -> Layout:
        return self._lay_out(code, with_probes=False)

    def _lay_out(self, code: CodeType, with_probes: bool) -> Layout:
        start = perf_counter()
        with collector.paused():
            layout = self.routine.layout_for(code, with_probes)
        _C.untrack(layout)
        Site.charge(perf_counter() - start)
        return layout


_routines: weakref.WeakValueDictionary[Any, Routine] = weakref.WeakValueDictionary()


def routine_of(code: CodeType) -> Routine:
    routine: Routine = _C.site_of(code).routine
    return routine


def reset_routines() -> None:
    for routine in list(_routines.values()):
        routine.reset()


def _is_top_level(code: CodeType) -> bool:
    """IPython 7 renames a cell's code from "<module>" to "<cell line: 0>"."""
    return not code.co_flags & inspect.CO_OPTIMIZED and code.co_name.startswith("<")


def _describe(code: CodeType) -> Site:
    _C.untrack(site := Site())
    site.treatment = treatment = treatment_of_function(code.co_filename, code.co_qualname)
    # A class body is run once, for its effects on a namespace.
    is_class_body = not code.co_flags & inspect.CO_OPTIMIZED and not _is_top_level(code)
    if is_class_body and treatment <= Treatment.INLINE:
        site.treatment = Treatment.PASS
    if site.treatment <= Treatment.INLINE:
        key = treatment, _content(code)
        known = _routines.get(key)
        site.routine = known or _routines.setdefault(key, Routine(code, treatment, hash(key)))
        site.routine.sites.add(site)
        site.may_loop = site.routine.may_loop
        site.entry = None if site.routine.can_suspend else site.routine.entry
    if is_sealed_unless_traced(code.co_filename, code.co_qualname):
        site.treatment = Treatment.SEALED
    return site


def _content(constant: Any) -> Any:
    """Equal only for constants that behave alike, so not for 1 and 1.0, or 0.0 and -0.0."""
    if type(constant) in (str, bytes, int, bool):
        return type(constant), constant
    if isinstance(constant, CodeType):
        return (
            constant.co_name,
            constant.co_code,
            constant.co_exceptiontable,
            constant.co_names,
            (constant.co_varnames, constant.co_cellvars, constant.co_freevars),
            (constant.co_argcount, constant.co_posonlyargcount, constant.co_kwonlyargcount),
            constant.co_flags,
            _content(constant.co_consts),
        )
    if isinstance(constant, tuple | frozenset):
        return type(constant), tuple(map(_content, constant))
    if isinstance(constant, slice):
        return slice, _content((constant.start, constant.stop, constant.step))
    if type(constant) in (float, complex):
        return repr(constant)
    return id(constant)  # the routine's own code keeps it alive


_C.set_describer(_describe)
