"""Holding a graph's compiled function against its uncompiled one, on the same inputs.

`gate` does so before Inductor's code is first used, with a `rehearsal`, which needs little memory.
`validate` and `--verify` work on copies:

    inputs --clones--> one run each way --observations--> results --comparison--> a difference?

Nothing here changes the tensors that it is given, the random state or a mode. Compiled code adds in
another order, and a graph may amplify that without bound: a tie in `argmax`, the kink of a `relu`,
Adam's step on a gradient that is all rounding error. So no fixed tolerance will do, and `rounding`
measures what the graph makes of such errors, value by value.
"""
