"""Runs CPython's own tests plainly and then under the monitor, and prints both outcomes as JSON."""

import contextlib
import gc
import importlib
import io
import json
import sys
import unittest

import magpy_nb
from magpy_nb.capture.code import libraries
from magpy_nb.capture.tracer import loops, monitor
from magpy_nb.runtime import misses, points

OUTCOMES = "errors", "failures", "skipped", "expectedFailures"


def force_capture():
    """The tests hold no tensor and are part of the standard library, so none would be watched."""
    libraries._STANDARD["test"] = libraries.Treatment.REGION
    libraries.treatment_of.cache_clear()
    misses.may_reach_tensors = lambda *_: True
    monitor.MAX_EMPTY_TRACES = monitor.MAX_TRACES
    points.MAX_EMPTY_KINDS = points.MAX_RECORDS
    loops.MAX_INSTRUCTIONS_WITHOUT_TENSORS = 5000
    counted, run = [], monitor.Monitor.run

    def counting(self, frames):
        try:
            return run(self, frames)
        finally:
            counted.append(self.instructions)

    counting.__code__ = counting.__code__.replace(co_filename=monitor.__file__)
    monitor.Monitor.run = counting
    return counted


def cases(suite):
    for test in suite:
        yield from cases(test) if isinstance(test, unittest.TestSuite) else [test]


def outcomes(name, wrap):
    sys.modules.pop(f"test.{name}", None)
    suite = unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module(f"test.{name}"))
    found = {}
    for case in cases(suite):
        found[case.id()] = "passed"
        case._callTestMethod = lambda method: wrap(method)()
    result = unittest.TestResult()
    with contextlib.redirect_stdout(io.StringIO()):
        suite.run(result)
    for kind in OUTCOMES:
        for case, text in getattr(result, kind):
            found[case.id()] = kind if kind == "expectedFailures" else f"{kind}: {text}"
    return found


def main(names):
    gc.freeze()  # Many tests collect garbage, which takes long among torch's objects.
    plain = {name: outcomes(name, lambda method: method) for name in names}
    counted, report = force_capture(), {}
    for name in names:
        counted.clear()
        hooked = outcomes(name, magpy_nb.compile(backend="eager", wait=True))
        report[name] = {"plain": plain[name], "hooked": hooked, "instructions": sum(counted)}
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1:])
