"""Deques. One from outside, such as a replay buffer, may be appended to and measured."""

from __future__ import annotations

import operator
from collections import deque
from typing import Any

from magpy_nb import _C
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.objects import iteration
from magpy_nb.capture.state.cuts import Cut, unmodelled
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NONE, Obj, Plain, Run, Shadow, new_object
from magpy_nb.capture.values import host
from magpy_nb.capture.values.queues import Queue
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, Step

_LIMIT = _C.class_entry(deque, "maxlen")


@models(deque)
def _deque(r: Recorder, iterable: Shadow | None = None, maxlen: Shadow = NONE) -> Run[Shadow]:
    limit = r.pin(maxlen)
    if limit is not None and (type(limit) is not int or limit < 0):
        raise Cut(Reason.RAISES, "deque()")
    made = new_object(deque, maxlen=maxlen)
    made.content = Queue(limit)
    if iterable is not None:
        yield from iteration.drain(r, iterable, lambda item: _append(r, made, item))
    return made


def _queue_of(r: Recorder, owner: Shadow) -> Queue:
    if r.kind(owner) is not deque or not isinstance(owner, Obj):
        raise Cut(Reason.RAISES, "a method of deque")
    r.recomputed.note_write(r, owner)  # Even a look counts, so that no block relies on one.
    if owner.content is None:
        r.touch(owner)
        limit = r.read(_C.field(owner.real, _LIMIT), _C.field, owner.step, _LIMIT)
        owner.content = Queue(r.pin(limit), deque.__len__(owner.real))
    queue: Queue = owner.content
    return queue


def _own_queue(r: Recorder, owner: Shadow) -> Queue:
    if owner.step is not None:
        raise unmodelled("this use of a deque from outside")
    return _queue_of(r, owner)


@models(deque.append)
def _append(r: Recorder, owner: Obj, item: Shadow, /) -> None:
    queue = _queue_of(r, owner)
    if not owner.is_new:
        r.mark_written(owner)
        if queue.limit is not None and queue.appends < queue.limit:
            # The real run has made the earlier appends, which a replay has not when it reads.
            step = Step(Kind.HOST, _pushed_out, (owner.step, queue.limit, queue.appends))
            r.drop(_pushed_out(owner.real, queue.limit, 0), step)
        r.assign(queue, "appends", queue.appends + 1)
    r.push(queue.items, item)
    if queue.limit is not None and len(queue.items) > queue.limit:
        r.assign(queue, "items", queue.items[1:])


def _pushed_out(owner: deque[Any], limit: int, appended: int) -> Any:
    """The old item, if any, that the next append removes after so many others."""
    size = deque.__len__(owner)
    position = size + appended - limit
    return deque.__getitem__(owner, position) if 0 <= position < size else None


@models(deque.appendleft)
def _append_left(r: Recorder, owner: Shadow, item: Shadow, /) -> None:
    queue = _own_queue(r, owner)
    r.assign(queue, "items", [item, *queue.items][: queue.limit])


def _model_pop(method: Any, position: int, rest: slice) -> None:
    @models(method)
    def _pop(r: Recorder, owner: Shadow, /) -> Shadow:
        queue = _own_queue(r, owner)
        items = queue.items
        if not items:
            raise r.error(IndexError)
        r.assign(queue, "items", items[rest])
        return items[position]


_model_pop(deque.pop, -1, slice(-1))
_model_pop(deque.popleft, 0, slice(1, None))


@models(deque.__len__)
def _len(r: Recorder, owner: Obj, /) -> Shadow:
    queue = _queue_of(r, owner)
    if owner.is_new:
        return Plain(len(queue.items))
    size = Plain(queue.first_size, Step(Kind.HOST, deque.__len__, (owner.step,)))
    size.is_typed = True
    if not queue.appends:
        return size
    grown = host.compute(r, operator.add, [size, Plain(queue.appends)])
    return grown if queue.limit is None else host.compute(r, min, [grown, Plain(queue.limit)])
