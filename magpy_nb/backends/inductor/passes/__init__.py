"""Rewrites of a traced graph, each a function that edits an `fx.Graph` in place.

Traced nodes carry a fake tensor in `meta["val"]`. A pass may insert calls of plain Python
functions: the graph is traced once more on its way into Inductor, and that opens them up.
"""
