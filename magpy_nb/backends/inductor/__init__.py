"""The `inductor` backend: a graph goes to a worker process, and an artifact comes back.

In the kernel, `admission` turns down what can't work, and `artifact` loads the answer. In the
worker, `lowering` runs the passes and Inductor, `wrapper` trims the Python that Inductor wrote, and
`kernels` builds its C++.

What is loaded behaves as eager does, or raises with its inputs unchanged. It never aborts the
process, and for a graph on the CPU it needs neither Inductor nor a compiler in the kernel.
"""
