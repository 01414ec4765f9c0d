"""`clear_output(wait=True)` leaves what it leaves in a plain cell. nbclient is the front end."""

import contextlib
import itertools

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionComplete

SETUP = """
import ipykernel, multiprocessing, sys, threading, time
if ipykernel.version_info < (6, 18):  # Widgets would use this package, which that kernel ignores.
    sys.modules["comm"] = None
import ipywidgets
from IPython.display import clear_output
def doubling(module, inputs):
    return lambda *inputs: [2 * one for one in module(*inputs)]
def show_at_the_end():  # as matplotlib does with a figure
    def show():
        get_ipython().events.unregister("post_execute", show)
        display("figure")
    get_ipython().events.register("post_execute", show)
def run(worker):
    worker.start(); worker.join()
END = {"end": "", "flush": True}
fork = multiprocessing.get_context("fork")
"""
LOOP = """
for turn in range(3):
    y = x * 2
    print("turn", turn)
    clear_output(wait=True)
"""
IN_WIDGET = "\nwith widget: print('inside'); clear_output(wait=True)"
# What follows the loop, and what is then left in the cell.
ENDINGS = {
    "nothing": ("", ["turn 2\n"]),
    "another clear": ("clear_output(wait=True)", ["turn 2\n"]),
    "a clear at once": ("clear_output()", []),
    "a print": ("print('end')", ["end\n"]),
    "stderr": ("print('magpy_nb', file=sys.stderr)", ["magpy_nb\n"]),
    "a value": ("1 + 1", ["2"]),
    "an error": ("1 / 0", ["ZeroDivisionError"]),
    "a figure": ("show_at_the_end()", ["'figure'"]),
    "a thread": ("run(threading.Thread(target=display, args=[5]))", ["5"]),
    "a child": (
        "run(fork.Process(target=print, args=['6\\n'], kwargs=END)); time.sleep(2)",
        ["6\n"],
    ),
    "an update": ("handle.update('new')", ["turn 2\n"]),
    "a widget": (IN_WIDGET, ["turn 2\n"]),
    "a print and a widget": ("print('end')" + IN_WIDGET, ["end\n"]),
    "a widget and a print": (IN_WIDGET + "\nprint('end')", ["end\n"]),
}
MAGIC = "%%magpy --backend eager --wait"


def execute(kernel, sources):
    """The texts that are left under each cell."""
    kernel.run(SETUP)
    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    # It is only fed messages. Its own loop can miss a reply that comes while it syncs a widget.
    front_end = NotebookClient(book, record_timing=False)
    front_end.kc = kernel.client
    for index, cell in enumerate(book.cells):
        front_end.clear_before_next_output = False
        request = kernel.client.execute(cell.source, stop_on_error=False)
        with contextlib.suppress(CellExecutionComplete):
            while True:
                message = kernel.client.get_iopub_msg(timeout=900)
                is_update = message["msg_type"] == "update_display_data"
                if is_update or message["parent_header"].get("msg_id") == request:
                    front_end.process_message(message, cell, index)
    return [texts(cell.outputs) for cell in book.cells]


def texts(outputs):
    """A timer may split a print in two, which a front end joins."""
    found = []
    for stream, group in itertools.groupby(outputs, lambda one: one.get("name")):
        parts = [one.get("text") or one.get("ename") or one.data["text/plain"] for one in group]
        found += ["".join(parts)] if stream else parts
    return found


@pytest.fixture(scope="module")
def shown(start_kernel):
    cells = {"objects": "widget = ipywidgets.Output(); handle = display(0, display_id=True)"}
    cells |= {(name, "plain"): LOOP + ending for name, (ending, _) in ENDINGS.items()}
    cells |= {(name, "magic"): MAGIC + LOOP + ending for name, (ending, _) in ENDINGS.items()}
    cells |= {
        "widget": "[output['text'] for output in widget.outputs]",
        "nested": "%%capture --no-stdout --no-display\n" + MAGIC + LOOP,
        "called": LOOP + "get_ipython().run_cell_magic('magpy', '--backend eager', 'y = x + 2');",
        "warned": "%%magpy --verify --backend doubling" + LOOP + "for _ in 'abc': y = x.sin()",
        "on": "%magpy on --backend eager --wait",
        "every cell": LOOP,
        "off": "%magpy off",
        "default": "%%magpy" + LOOP.replace("x * 2", "x.sin().cos().exp().tanh().neg().abs()"),
        "wait": "%magpy wait\nfor t in threading.enumerate(): t.name == 'magpy views' and t.join()",
        "unload": LOOP + "%unload_ext magpy_nb\nprint('end')",
        "unloaded": LOOP,
    }
    return dict(zip(cells, execute(start_kernel(), cells.values()), strict=True))


@pytest.mark.parametrize("name", ENDINGS)
def test_the_line_comes_after_what_a_plain_cell_leaves(shown, name):
    *outputs, line = shown[name, "magic"]
    assert outputs == shown[name, "plain"] == ENDINGS[name][1]
    assert line.startswith("magpy: ") and " 0 hits" not in line


def test_a_clear_in_a_widget_stays_there(shown):
    assert shown["widget"] == [repr(["inside\n"])]


@pytest.mark.parametrize("name", ["nested", "called", "every cell", "default"])
def test_other_ways_to_the_line(shown, name):
    output, line = shown[name]
    assert output == "turn 2\n" and line.startswith("magpy: ")


def test_the_line_is_still_updated(shown):
    assert "1 graph compiled since" in shown["default"][1]


def test_a_warning_of_ours_wipes_nothing(shown):
    output, *warnings, line = shown["warned"]
    assert output == "turn 2\n" and line.startswith("magpy: ")
    assert "a graph now runs uncompiled" in warnings[-1]


def test_unloading_lets_go_of_a_clear(shown):
    assert (shown["unload"], shown["unloaded"]) == (["end\n"], ["turn 2\n"])


def test_the_request_for_a_compiler_wipes_nothing(start_kernel, tmp_path):
    kernel = start_kernel(PATH=str(tmp_path), CXX="g++", MAGPY_CACHE_DIR=str(tmp_path / "cache"))
    ((output, line),) = execute(kernel, ["%%magpy --wait --quiet" + LOOP])
    assert output == "turn 2\n" and "Install g++" in line


def test_a_clear_goes_out_before_a_request_for_input(start_kernel):
    kernel, kinds = start_kernel(), []
    kernel.client.execute_interactive(
        MAGIC + "\nget_ipython().display_pub.clear_output(True); y = x + 1; answer = input()",
        output_hook=lambda message: kinds.append(message["msg_type"]),
        stdin_hook=lambda _: kernel.client.input("answer"),
        timeout=900,
    )
    # Not every front end shows the answer, so the clear may still be pending. The line stays away.
    assert "clear_output" in kinds and "display_data" not in kinds
