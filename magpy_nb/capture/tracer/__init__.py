"""The interpreter's events in, traces out.

`monitor` gets the events, `stepping` applies each instruction, and `segments` starts and ends
traces.
"""
