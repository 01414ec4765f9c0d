"""The data that capture, the compiler and the runtime share.

Capture turns one real run into `Trace`s: values, guards, tensor operations and effects. The
compiler turns each into a `Graph` and a record around it. Nothing here knows how CPython runs
code or how Inductor compiles it.
"""
