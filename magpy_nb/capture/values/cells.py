"""The cells that closures share."""

from __future__ import annotations

from types import CellType

from magpy_nb import _C
from magpy_nb.capture.state.cuts import unmodelled
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NULL, Obj, Plain, Shadow, new_object
from magpy_nb.ir.steps import Kind, Step

CONTENTS = "cell_contents"
_DESCRIPTOR = Plain(_C.class_entry(CellType, CONTENTS))


def new_cell(value: Shadow) -> Obj:
    return new_object(CellType, cell_contents=None if value is NULL else value)


def load(r: Recorder, cell: Shadow) -> Shadow | None:
    assert isinstance(cell, Obj)
    r.recomputed.note_read(cell)
    if CONTENTS not in cell.fields:
        r.touch(cell)
        cell.fields[CONTENTS] = r.find(_C.cell_content(cell.real), _C.cell_content, cell.step)
    return cell.fields[CONTENTS]


def store(r: Recorder, cell: Shadow, value: Shadow) -> None:
    assert isinstance(cell, Obj)
    r.recomputed.note_write(r, cell)
    if not cell.is_new:
        r.drop(_C.cell_content(cell.real), Step(Kind.HOST, _C.cell_content, (cell.step,)))
        r.mark_written(cell)
        r.put(r.effects.written_fields, (cell, CONTENTS), _DESCRIPTOR)
    r.put(cell.fields, CONTENTS, value)


def clear(r: Recorder, cell: Shadow) -> None:
    assert isinstance(cell, Obj)
    if not cell.is_new:
        raise unmodelled("deleting a variable that a closure from outside shares")
    r.recomputed.note_write(r, cell)
    r.put(cell.fields, CONTENTS, None)
