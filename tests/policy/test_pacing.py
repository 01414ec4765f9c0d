"""When the worker runs beside a cell, on a made-up clock."""

from itertools import pairwise

import pytest

from magpy_nb.policy.account import SAVINGS_SHARE, STAKE_SECONDS, SessionAccount
from magpy_nb.policy.pacing import COMPILE_SECONDS, PATIENCE_SECONDS, Pacer, Reading

STEP = 0.25


class Machine:
    def __init__(self, cores=8):
        self.account, self.reading, self.is_held = SessionAccount(0), Reading(0, 0, 0), False
        self._pacer = Pacer(cores)

    def run(self, seconds, cost, load=2, is_awaited=False, lends=False):
        """The worker delays the kernel by `cost` of its own time. Returns its share of the time."""
        running = 0
        for _ in range(steps := round(seconds / STEP)):
            wall, cpu, delay, lending = self.reading
            running += not self.is_held
            delay += 0 if self.is_held else cost * STEP
            self.reading = Reading(wall + STEP, cpu + load * STEP, delay, lending + lends * STEP)
            self.is_held = self._pacer.holds(self.account, is_awaited, self.reading)
        return running / steps


def test_a_cell_that_needs_every_core_loses_little():
    machine = Machine(cores=2)
    assert machine.run(2, cost=0.5) > 0 and machine.run(30, cost=0.5) == 0
    assert machine.reading.delay <= STAKE_SECONDS
    assert machine.account.affords_capture(True, 32)


@pytest.mark.parametrize("cost", [0.4, 0.8])
def test_once_held_it_goes_on_when_savings_pay_for_a_whole_compile_at_its_cost(cost):
    machine, price = Machine(cores=2), cost * COMPILE_SECONDS / SAVINGS_SHARE
    machine.run(5, cost)
    machine.account.saved_seconds += 0.9 * price
    assert machine.is_held and machine.run(1, cost) == 0
    machine.account.saved_seconds += 0.2 * price
    assert machine.run(1, cost) > 0


def test_where_cores_are_free_a_passing_delay_holds_it_only_until_it_is_repaid():
    machine = Machine()
    machine.run(2, cost=0.26)
    assert machine.is_held and machine.run(30, cost=0) > 0.9


def test_a_free_core_is_used_even_in_debt():
    machine = Machine()
    machine.account.charge(10, 0)
    assert machine.run(30, cost=0) == 1


def test_the_last_free_core_is_not_quite_free():
    machine = Machine(cores=2)
    assert machine.run(0.75, cost=0, load=1) == 1
    assert 0 < machine.run(30, cost=0, load=1) < 0.02


def test_a_core_that_graphs_lend_costs_only_what_they_lose():
    assert Machine(cores=2).run(30, cost=0, load=1, lends=True) == 1


@pytest.mark.parametrize("change", [{"load": 0}, {"is_awaited": True}])
def test_it_goes_on_when_the_kernel_is_idle_or_waits(change):
    machine = Machine()
    machine.account.charge(10, 0)
    machine.run(5, cost=0.1)
    assert machine.is_held and machine.run(5, cost=0.1, **change) == 1 - STEP / 5


@pytest.mark.parametrize("cores, debt", [(2, 0), (8, STEP)])
def test_a_machine_that_others_overload_costs_one_reading_at_most(cores, debt):
    machine = Machine(cores)
    machine.run(30, cost=64)
    assert machine.account.balance(30) >= -debt


@pytest.mark.parametrize("cores, load, seconds", [(2, 2, PATIENCE_SECONDS), (2, 0, 1), (8, 2, 1)])
def test_an_unfunded_compile_begins_only_on_a_free_core_or_in_a_long_cell(cores, load, seconds):
    pacer, readings = Pacer(cores), [Reading(wall, load * wall, 0) for wall in range(100)]
    assert (
        next(now.wall for before, now in pairwise(readings) if pacer.admits(before, now)) == seconds
    )


def test_a_pause_starts_the_wait_for_a_long_cell_again():
    pacer, almost = Pacer(2), PATIENCE_SECONDS - 1
    assert not pacer.admits(Reading(0, 0, 0), Reading(almost, almost, 0))
    assert not pacer.admits(Reading(600, almost, 0), Reading(602, almost + 2, 0))


def test_a_long_cell_gets_its_code_in_the_end():
    machine = Machine()
    machine.run(2 * PATIENCE_SECONDS, cost=0.1)
    assert machine.run(100, cost=0.1) == 1


def test_compiling_beside_an_idle_kernel_costs_nothing():
    machine = Machine(cores=2)
    assert machine.run(40, cost=0, load=0) == 1 and machine.account.worker_seconds == 0
