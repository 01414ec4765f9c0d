"""One real run in, traces out.

The monitor hears of each instruction just before the interpreter runs it, and applies it to
*shadows*: stand-ins that say where each value came from. It changes nothing and calls no user
code. What a shadow learns from an outside object becomes a guard, a tensor op becomes a node,
and a write stays in an overlay until the trace ends.

A model of an operation is a generator. It yields a `Frame` when the real operation is about to
call Python, and is sent that frame's result. It raises `Cut` at anything it can't follow: the
trace then ends before that instruction, the interpreter runs it, and a new trace starts after it.
So an incomplete model costs speed, never correctness.
"""
