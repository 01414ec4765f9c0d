"""A graph in, a function that runs it out.

`choice` names the backends. `fx_module` runs a graph as it was recorded, `in_process` hands it to a
backend of the user's, and `inductor` generates code. Any of them may decline, with a reason.
"""
