"""Keeps output of ours from setting off a cell's `clear_output(wait=True)`.

Such a clear does nothing until the cell's next output, so it can as well be sent just before that.
Until then it is held here. Output of ours that comes meanwhile waits for the end of the cell, and
goes out ahead of a clear that is still held.

This works at the kernel's socket. Only there do the messages of all threads and forked children
pass in the front end's order, and on one thread.
"""

from __future__ import annotations

import contextlib
import re
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

_DISPLAY_PREFIX = "magpy-line-"
# All that one flush of stderr holds, if that is only our warnings, each with its line of source.
_OUR_WARNINGS = re.compile(
    r"(?:(?:.*: RuntimeWarning: )?magpy_nb(?::| is tested) .*\n(?:  .*\n)?)+"
)
_OUTPUTS = ("stream", "display_data", "execute_result", "error")

Send = Callable[[], object]


def new_display_id() -> str:
    """For a display of ours, which is known by it."""
    return _DISPLAY_PREFIX + uuid.uuid4().hex


@dataclass(slots=True)
class _Cell:
    held_clear: Send | None = None
    # A waiting clear has been sent, and no output has set it off yet.
    has_sent_clear: bool = False
    # The `Output` widgets that take this cell's outputs and clears, by their comms.
    widgets: set[str] = field(default_factory=set)
    postponed: list[Send] = field(default_factory=list)

    def release_clear(self) -> None:
        if self.held_clear is not None and not self.widgets:
            self.held_clear()
            self.held_clear, self.has_sent_clear = None, True

    def end(self) -> None:
        # A widget that still takes the output may have a clear of its own pending.
        if not self.has_sent_clear and not self.widgets:
            for send in self.postponed:
                send()
        self.release_clear()


class _Router:
    """Runs on the kernel's IOPub thread alone."""

    def __init__(self, session: Any, running: str | None) -> None:
        self._session = session
        # The requests that are being handled, by their ids.
        self._cells = {} if running is None else {running: _Cell()}

    def send(self, send_frames: Callable[..., object], frames: Any, *args: Any, **kw: Any) -> None:
        send = partial(send_frames, frames, *args, **kw)
        try:
            is_kept = self._keeps(frames, send)
        except (ValueError, LookupError, TypeError, AttributeError):  # no message that we know
            is_kept = False
        if not is_kept:
            send()

    def release_clears(self) -> None:
        for cell in self._cells.values():
            cell.release_clear()

    def close(self) -> None:
        while self._cells:
            self._cells.popitem()[1].end()

    def _keeps(self, frames: Any, send: Send) -> bool:
        """Whether the message is to be sent later. What must go before it is sent now."""
        unpack = self._session.unpack
        _, (_, header, parent, _, content, *_) = self._session.feed_identities(frames)
        kind, request = unpack(header)["msg_type"], unpack(parent).get("msg_id")
        cell = self._cells.get(request)
        if kind == "execute_input":
            self._cells[request] = _Cell()
        elif kind == "comm_msg" and b"msg_id" in content:
            self._note_widget(unpack(content))
        elif kind == "update_display_data":  # It must not overtake the display that it updates.
            cell = next((one for one in self._cells.values() if one.postponed), None)
            if cell is not None and self._is_ours(kind, content):
                cell.postponed.append(send)
                return True
        elif cell is None:
            return False
        elif kind == "status" and unpack(content)["execution_state"] == "idle":
            self._cells.pop(request).end()
        elif kind == "clear_output" and not cell.widgets:
            if unpack(content).get("wait"):
                cell.held_clear = send
                return True
            cell.release_clear()
            cell.has_sent_clear = False  # This one leaves nothing to wipe.
        elif kind in _OUTPUTS:
            may_wipe = cell.held_clear is not None or cell.has_sent_clear or cell.widgets
            if may_wipe and self._is_ours(kind, content):
                cell.postponed.append(send)
                return True
            if not cell.widgets:
                cell.release_clear()
                cell.has_sent_clear = False
        return False

    def _note_widget(self, message: dict[str, Any]) -> None:
        """An `Output` widget takes the output of the request that its `msg_id` names."""
        taken = message["data"]["state"]["msg_id"]
        for request, cell in self._cells.items():
            (cell.widgets.add if request == taken else cell.widgets.discard)(message["comm_id"])

    def _is_ours(self, kind: str, packed: bytes) -> bool:
        if b"magpy" not in packed:
            return False
        content = self._session.unpack(packed)
        if kind == "stream":
            return content["name"] == "stderr" and bool(_OUR_WARNINGS.fullmatch(content["text"]))
        return str(content.get("transient", {}).get("display_id")).startswith(_DISPLAY_PREFIX)


@contextlib.contextmanager
def holding_clears(shell: Any) -> Iterator[None]:
    """Outside ipykernel this does nothing. A terminal clears at once."""
    kernel: Any = getattr(shell, "kernel", None)
    thread: Any = getattr(kernel, "iopub_thread", None)
    if not hasattr(getattr(thread, "socket", None), "underlying"):  # or it is no socket of ZeroMQ's
        yield
        return
    router = _Router(kernel.session, shell.parent_header.get("header", {}).get("msg_id"))

    def ask_for_input(send_frames: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        # A front end may add the answer to the outputs, which sets off the clear.
        thread.schedule(router.release_clears)
        return send_frames(*args, **kwargs)

    outputs = contextlib.ExitStack()
    outputs.callback(router.close)
    # On that thread, so that it comes after the end of an earlier load.
    thread.schedule(partial(outputs.enter_context, _sending_through(thread.socket, router.send)))
    try:
        with _sending_through(kernel.stdin_socket, ask_for_input):
            yield
    finally:
        thread.schedule(outputs.close)


@contextlib.contextmanager
def _sending_through(socket: Any, route: Callable[..., object]) -> Iterator[None]:
    original = socket.send_multipart
    socket.send_multipart = partial(route, original)
    try:
        yield
    finally:
        socket.send_multipart = original
