"""A log message is an effect, as `print` is, while the standard handlers only write it out."""

from __future__ import annotations

import logging
import operator
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from magpy_nb import _C
from magpy_nb.capture.code.libraries import Treatment, treatment_of
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.objects import attributes
from magpy_nb.capture.state import output
from magpy_nb.capture.state.cuts import Cut
from magpy_nb.capture.state.frames import Frame, origin_of
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Obj, Plain, Run, Shadow, is_plain
from magpy_nb.capture.values import host
from magpy_nb.capture.values.stores import entries_of, items_of
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, Step

_GLOBALS = vars(logging)
_LOGGERS = logging.Logger, logging.RootLogger
_HANDLERS = logging.StreamHandler, logging.FileHandler, type(logging.lastResort)
_STYLES = logging.PercentStyle, logging.StrFormatStyle, logging.StringTemplateStyle
# A message may call any method of these.
_USED = *_LOGGERS, *_HANDLERS, *_STYLES, logging.NullHandler, logging.Formatter, logging.LogRecord
_CLASSES = {base for cls in _USED for base in cls.__mro__[:-1]}


@models(logging.Manager.getLogger)
def _get_logger(r: Recorder, manager: Shadow, name: Shadow, /) -> Run[Shadow]:
    """Its lock matters only to a logger that has to be made."""
    loggers = entries_of(r, (yield from attributes.get(r, manager, "loggerDict")))
    found = loggers.get(r, name) if r.kind(name) is str else None
    if found is None or not _has_class(r, found, _LOGGERS):
        raise Cut(Reason.UNKNOWN_CALL, "this getLogger()")
    r.frame.is_tolerant = True
    return found


def _has_class(r: Recorder, value: Shadow, known: tuple[type, ...]) -> bool:
    cls = r.class_of(value)
    is_known = any(cls.real is one for one in known)
    if is_known and cls.step is not None:
        r.guard(_C.is_same, cls.step, cls.real)
    return is_known


@models(vars(logging.Logger)["_log"])
def _log(r: Recorder, logger: Obj, level: Shadow, message: Shadow, args: Shadow, /) -> None:
    frame: Frame | None = r.frame
    index = r.frame.index
    while frame is not None and frame.code.real.co_filename == logging.__file__:
        index, frame = frame.caller_index, frame.caller
    values = [message, *items_of(r, args).all(r)]
    is_text = r.kind(message) is str and all(isinstance(value, Plain) for value in values)
    if frame is None or logger.is_new or not is_text or not _only_writes(logger.real):
        raise Cut(Reason.UNKNOWN_CALL, "this log message")
    parts = {id(part) for part in _configuration(logger.real)}
    if r.class_writes or any(id(owner.real) in parts for owner in r.effects.written):
        raise Cut(Reason.UNKNOWN_CALL, "a log message after a change to its logger")
    r.guard(operator.truth, Step(Kind.HOST, _only_writes, (logger.step,), "the logger's handlers"))
    if len(values) > 1:  # Where this fails, a handler would print the stack.
        host.compute(r, operator.mod, [message, args])
    operands = (r.operand(value) for value in (level, *values))
    output.defer(r, _emit, logger.step, frame.code.step, index, *operands)
    r.frame.is_tolerant = True


def _emit(logger: logging.Logger, code: CodeType, index: int, level: int, *values: Any) -> None:
    file, line, function = origin_of(code, index)
    logger.handle(
        logger.makeRecord(logger.name, level, file, line, values[0], values[1:], None, function)
    )


def _chain(logger: Any) -> Iterator[Any]:
    while logger is not None:
        yield logger
        logger = logger.parent if type(logger) in _LOGGERS and logger.propagate else None


def _handlers(logger: Any) -> list[Any]:
    return [handler for one in _chain(logger) for handler in one.handlers] or [logging.lastResort]


def _only_writes(logger: Any) -> bool:
    """Whether a message would run no code of the user's."""
    if logging.getLogRecordFactory() is not logging.LogRecord or not _has_own_methods():
        return False
    if not all(_is_unchanged(one, _LOGGERS) for one in _chain(logger)) or logger.filters:
        return False
    return all(type(one) is logging.NullHandler or _is_usual(one) for one in _handlers(logger))


def _has_own_methods() -> bool:
    """Whether logging calls no code that others have put into its classes.

    Libraries add methods that it never calls, such as `warning_once`.
    """
    codes, foreign = [], set()
    for cls in _CLASSES:
        for name, entry in vars(cls).items():
            if type(entry) is FunctionType and entry.__globals__ is _GLOBALS:
                codes.append(entry.__code__)
            elif type(entry) is FunctionType or (_is_method(entry) and not _is_native(entry)):
                foreign.add(name)
    if any(name.startswith("__") for name in foreign):
        return False
    return not foreign or all(foreign.isdisjoint(code.co_names) for code in codes)


def _is_method(entry: Any) -> bool:
    return callable(entry) or type(entry) is classmethod


def _is_native(entry: Any) -> bool:
    return is_plain(entry.__func__ if type(entry) in (classmethod, staticmethod) else entry)


def _is_usual(handler: Any) -> bool:
    if not _is_unchanged(handler, _HANDLERS) or handler.filters:
        return False
    if (formatter := handler.formatter) is not None and not (
        _is_unchanged(formatter, (logging.Formatter,)) and _is_unchanged(formatter._style, _STYLES)
    ):
        return False
    code = getattr(_C.class_entry(type(handler.stream), "write"), "__code__", None)
    return code is None or treatment_of(code.co_filename) is Treatment.SEALED


def _is_unchanged(value: Any, known: tuple[type, ...]) -> bool:
    """Of such a class, with none of its methods replaced."""
    cls = type(value)
    return cls in known and not any(callable(getattr(cls, name, None)) for name in vars(value))


def _configuration(logger: Any) -> Iterator[Any]:
    """The containers that a message reads. A replay writes to them only after its output."""
    yield from (vars(logging), vars(sys))
    handlers = _handlers(logger)
    formatters = [handler.formatter for handler in handlers if handler.formatter is not None]
    styles = (formatter._style for formatter in formatters)
    for owner in (*_chain(logger), *handlers, *formatters, *styles):
        yield vars(owner)
        yield from (part for part in vars(owner).values() if type(part) is list)
