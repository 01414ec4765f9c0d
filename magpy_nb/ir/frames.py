"""A suspended frame is a plain list, so that native programs can read and build one.

It holds the fields below, then the frame's locals, then its stack. `INDEX` is the instruction
that runs next; in a frame that is waiting for a callee, it is the calling instruction, whose
operands are already off the stack.
"""

from __future__ import annotations

from typing import Any

CODE, GLOBALS, NAMES, INDEX, SLOTS = range(5)

Suspended = list[Any]
