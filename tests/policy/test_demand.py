"""The order of compiles, on a made-up clock."""

import pytest

from magpy_nb.policy.demand import Clock, Demand, Payback, ScheduleDemand


def ran(clock, runs, seconds):
    demand = Demand(clock, 100)
    for _ in range(runs):
        demand.note_run(seconds)
    return demand


def first(demands):
    return max(demands, key=lambda demand: demand.expected_seconds)


def test_the_run_after_a_sweep_goes_first_and_the_sweep_is_stale():
    clock = Clock()
    sweep = [ran(clock, 100, 0.001) for _ in range(200)]
    assert first(sweep) is sweep[-1] and sum(not one.is_stale for one in sweep) <= 11
    final = ran(clock, 3000, 0.001)
    assert first([*sweep, final]) is final
    assert all(one.is_stale for one in sweep) and not final.is_stale


def test_the_graphs_of_one_step_stay_fresh_and_the_longest_goes_first():
    clock = Clock()
    small, large = Demand(clock, 100), Demand(clock, 100)
    for _ in range(100):
        small.note_run(0.0001)
        large.note_run(0.01)
    assert first([small, large]) is large and not small.is_stale


def test_a_stale_graph_is_fresh_once_it_runs_again():
    clock = Clock()
    old = ran(clock, 1, 0.01)
    ran(clock, 1, 10)
    assert old.is_stale
    old.note_run(0.01)
    assert not old.is_stale


def test_a_graph_of_few_ops_is_too_small_unless_its_runs_are_long():
    small = Demand(Clock(), 3)
    for _ in range(100_000):
        small.note_run(0.00001)
    assert small.is_too_small and not ran(Clock(), 1, 0.00001).is_too_small
    for _ in range(100):
        small.note_run(0.1)
    assert not small.is_too_small


@pytest.mark.parametrize("op_seconds, runs", [(1e-6, 2), (1.05e-4, 11), (1.005e-3, 101)])
def test_a_schedule_comes_the_later_the_longer_its_kernels_take(op_seconds, runs):
    demand, dues = ScheduleDemand(), []
    for _ in range(200):
        dues.append(demand.is_due(50))
        demand.note_run(50 * op_seconds)
    assert dues.index(True) == runs and all(dues[runs:])


@pytest.mark.parametrize(
    ("savings", "runs"),
    [([], 32), ([1 / 128], 8), ([1 / 1024], 64), ([1 / 128, -1 / 256], 32), ([0.0], 256)],
)
def test_a_schedule_for_one_of_many_sizes_waits_until_it_would_have_paid(savings, runs):
    payback = Payback()
    demand = ScheduleDemand(payback)
    for saved in savings:
        payback.cost_seconds += 1 / 16
        payback.note_schedule(saved)
    for _ in range(runs):
        assert not demand.is_due(100)
        demand.note_run(1e-3)
    assert demand.is_due(100)
