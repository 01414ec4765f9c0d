"""Calls across the edge of a chunk of Python's frame stack map no memory."""

import resource

import magpy_nb._C  # noqa: F401


def descend(depth):
    return depth and descend(depth - 1)


def test_deep_calls_touch_no_new_pages():
    descend(500)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(1000):
        descend(500)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 500
