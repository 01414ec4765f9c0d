"""Generated programs do under the JIT all that they do in plain Python.

The default is a short run with a fixed seed. For a long one:

    MAGPY_PROGRAMS=20000 MAGPY_COMPILED_PROGRAMS=300 MAGPY_SEED=1 \\
        python -m pytest -s tests/property/test_programs.py
"""

import collections
import os
from unittest import mock

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis.internal.conjecture import providers
from property.programs import programs
from property.running import run

import magpy_nb
from magpy_nb import _C
from magpy_nb.capture.state.recorder import Recorder

PROGRAMS = int(os.environ.get("MAGPY_PROGRAMS", 400))
COMPILED_PROGRAMS = int(os.environ.get("MAGPY_COMPILED_PROGRAMS", 4))
SEED = int(os.environ.get("MAGPY_SEED", 0))
# Falling back to plain Python would pass every comparison. These are shares of the programs.
AT_LEAST = {
    "graphs": 0.9,
    "hits": 0.85,
    "hits after a change": 0.7,
    "hits on a new size": 0.15,
    "exceptions": 0.1,
}


def for_programs(count, number, phases, action):
    rules = settings(
        max_examples=count,
        phases=phases,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )

    @seed(number)
    @rules
    @given(programs())
    def each(program):
        action(program)

    # Hypothesis also draws the constants of our source, so any edit would change the programs.
    with mock.patch.object(providers, "_get_local_constants", providers.Constants):
        each()


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_same_as_plain_python():
    outcomes = {}

    def compare(program):
        outcomes[hash(repr(program))] = run(program)

    for_programs(PROGRAMS, SEED, [Phase.generate, Phase.shrink], compare)
    counts = collections.Counter(name for outcome in outcomes.values() for name in outcome)
    shares = {name: round(count / len(outcomes), 3) for name, count in sorted(counts.items())}
    print(f"\n{len(outcomes)} distinct programs; the share with {shares}")
    assert len(outcomes) >= 0.8 * PROGRAMS
    assert all(shares.get(name, 0) >= share for name, share in AT_LEAST.items()), shares


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_same_once_guards_have_become_memos():
    outcomes = []
    phases = [Phase.generate, Phase.shrink]
    for_programs(PROGRAMS // 4, SEED, phases, lambda one: outcomes.append(run(one, repeats=6)))
    share = sum("a change under a memo" in outcome for outcome in outcomes) / len(outcomes)
    print(f"\nthe share with a change under a memo: {share:.3f}")
    assert share >= 0.4


def share_with(name, count, **options):
    outcomes, defaults = [], {"backend": "inductor", "wait": False}
    action = lambda one: outcomes.append(run(one, **defaults, **options))
    for_programs(count, SEED + 1, [Phase.generate], action)
    share = sum(name in outcome for outcome in outcomes) / len(outcomes)
    print(f"\nthe share with {name}: {share:.3f}")
    return share


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_same_under_default_options_before_code_arrives():
    assert share_with("hits after a change", PROGRAMS // 8, repeats=3) >= 0.6


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_same_under_default_options_as_code_is_checked_and_timed():
    share = share_with("checked code", COMPILED_PROGRAMS, repeats=12, between_calls=magpy_nb.wait)
    assert share >= 0.5


GUARDS = {
    "absence": lambda test, args: test is _C.is_same and args[1] is _C.MISSING,
    "an integer": lambda test, args: test is _C.is_equal and type(args[1]) is int,
}


@pytest.mark.parametrize("name", GUARDS)
def test_a_missing_guard_is_noticed(monkeypatch, name):
    guard = Recorder.guard

    def guard_the_rest(r, test, *args, **options):
        if not GUARDS[name](test, args):
            guard(r, test, *args, **options)

    monkeypatch.setattr(Recorder, "guard", guard_the_rest)
    with pytest.raises(AssertionError, match=r"in plain Python, .* under the JIT"):
        for_programs(2000, 0, [Phase.generate], run)
