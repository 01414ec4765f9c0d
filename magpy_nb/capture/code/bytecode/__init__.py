"""Code objects in; version-neutral instructions, and copies with probes, out.

This is the only Python that knows how CPython's versions differ. Everything else names a place
in code by its index in a `Listing`, which is the same with and without probes.
"""
