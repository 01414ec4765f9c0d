"""A subshell fires the shell's events, and runs cells, on a thread of its own."""

import threading

import pytest

MAGIC = "%%magpy --backend eager --wait\n"


def on_another_thread(action):
    thread = threading.Thread(target=action)
    thread.start()
    thread.join()


def interleave(shell, action):
    """Have it run at each point between the transforming of a cell and its code."""
    main = threading.get_ident()

    def pause(argument=None):
        if threading.get_ident() == main:
            on_another_thread(action)
        return argument

    shell.input_transformers_post.append(pause)
    shell.events.register("pre_execute", pause)
    shell.events.register("pre_run_cell", pause)


def widget_message(shell):
    shell.events.trigger("pre_execute")
    shell.events.trigger("post_execute")


DISTURBANCES = {
    "a widget message": widget_message,
    "a completeness request": lambda shell: shell.transform_cell("1 + 1"),
    "a cell": lambda shell: shell.run_cell("other = 1"),
}


@pytest.mark.parametrize("name", DISTURBANCES)
@pytest.mark.parametrize("header", [MAGIC, ""])
def test_the_cell_runs_under_the_jit_with_its_flags(notebook, header, name):
    notebook.run("%magpy on --backend eager --wait" + " --quiet" * bool(header))
    interleave(notebook.shell, lambda: DISTURBANCES[name](notebook.shell))
    for _ in range(3):
        outcome = notebook.run(header + "y = x + 1")
    assert "1 hit" in outcome.lines[-1]
    assert notebook.counts() == {"hits": 2, "graphs": 1, "breaks": 0}
    assert "run_ast_nodes" not in vars(notebook.shell)


def test_flags_stay_with_their_own_thread(notebook):
    cells = {"plain = x * 3": MAGIC + "y = x + 1", MAGIC + "y = x + 1": "plain = x * 3"}
    waiting = []
    interleave(notebook.shell, lambda: waiting and notebook.shell.run_cell(waiting[0]))
    for ours, theirs in cells.items():
        waiting[:] = [theirs]
        notebook.run(ours)
    assert notebook.counts() == {"hits": 3, "graphs": 1, "breaks": 0}


def test_a_timed_body_shows_one_line_amid_widget_messages(notebook):
    notebook.variables["message"] = lambda: on_another_thread(
        lambda: widget_message(notebook.shell)
    )
    outcome = notebook.run(f"%%timeit -n 3 -r 1\n{MAGIC}y = x + 1\nmessage()")
    assert len(outcome.lines) == 1 and notebook.counts()["hits"] == 2
