"""The IPython front end: magics, the summary line and the statistics widget.

In come cells and flags. Out go code objects for the session to watch, and views of its event
log. A cell must behave as it does without the magic, so IPython itself runs the code, shows
values and tracebacks, and keeps the history. Nothing here decides what is captured or compiled,
and only this folder needs IPython or ipywidgets.

    magics.py    the commands, and loading them       flags.py    their flags and completion
    header.py    finds `%%magpy` atop a cell          blocks.py   groups statements into regions
    runner.py    runs a cell's blocks                 labels.py   file names to `In[n]`
    summary.py   the line under a cell                views/      the statistics, as text and HTML
    widget.py    those in tabs                        inspector.py  its pages about one graph
    ticker.py    keeps the line and the widget live   cache.py    `%magpy cache`
    debuggers.py sets JupyterLab's idle debugger aside
    waiting.py   `%magpy wait`, with its bar
    clears.py    keeps our output from setting off a pending `clear_output`
"""
