"""Suspended frames in, their result out, by replay or by the interpreter.

`driver` is the JIT's whole life: plain Python, a hit, or a miss. A `Point` is a place where frames
get suspended, and holds the records that start there. One `session` holds all points and graphs,
and the event log. Nothing here keeps an object of the user's alive.
"""
