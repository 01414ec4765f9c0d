"""A call that takes tensors in, a node of the graph out.

`dispatch` decides what a use of a tensor is, and `nodes` records an op from what the real one did.
"""
