"""Eager's own kernels, with no Python or autograd between them, and no compiler.

`recording` runs a graph once, and gives a schedule. `planning` places its buffers, and `linking`
makes a native function of both. That has to give eager's very bits, which `verify/exact.py` checks.
Any step may raise `DeclinedError`, and the graph then goes on running as it was written.
"""
