"""Trace in, record out.

`record.assemble` splits a trace into a `Graph` and a native program around it. `Compiler` turns a
graph into a faster function, under one of the backends. A program commits whole or not at all:
until its last check has passed, everything that it has done can be taken back.
"""
