"""The speed-up on the line under a cell and in the overview, on a made-up clock."""

import re

import pytest

import magpy_nb
from magpy_nb.policy import trials
from magpy_nb.report.gains import Gain, Timing
from magpy_nb.runtime.session import session

LOOP = "%%magpy --backend eager\nfor _ in range(200): y = x.sin()"


@pytest.fixture
def costs(notebook, clock, slow_graphs):
    """Of a turn: 10 ms as plain Python, and 2 ms in a hit. A capture takes 100 ms."""
    seconds = {"hit": 0.002}
    clock.plain_seconds, clock.capture_seconds = 0.01, 0.1
    slow_graphs(lambda *_: seconds["hit"])
    return seconds


def plain_seconds(run):
    return run.seconds * run.speed_up


def cells():
    return list(magpy_nb.stats().to_frame("cells").itertuples())


def test_a_speed_up_is_the_whole_cells(notebook, costs):
    first, second = (notebook.run(LOOP).lines[0] for _ in range(2))
    # The clock stands still in the two turns that miss.
    assert list(map(plain_seconds, cells())) == pytest.approx([1.98, 2.0], abs=0.011)
    assert cells()[0].capture_seconds >= 0.1 and cells()[0].speed_up < 4
    assert "5.0x eager's speed · 100% in graphs · 200 hits" in second and "slower" not in first
    overview = notebook.run("%magpy_stats --text").stdout
    saved = sum(run.saved_seconds for run in cells())
    assert re.search(rf"Time saved +{saved:.2f} s", overview) and "reached" in overview


def test_hits_before_a_trial_are_counted_once_it_has_ended(notebook, costs):
    notebook.run(LOOP)
    (region,) = (row for row in magpy_nb.stats().to_frame("regions").itertuples() if row.hits)
    assert region.saved_seconds == pytest.approx(0.008 * region.hits)


def test_a_cell_that_loses_says_so_and_why(notebook, costs):
    costs["hit"] = 0.05
    (line,) = notebook.run(LOOP).lines
    assert re.search(r"0\.\d\dx eager's speed: slower, with .* on replays that lost", line)
    overview = notebook.run("%magpy_stats --text").stdout
    assert re.search(r"Time saved +-", overview) and "reached" not in overview


def test_a_run_that_only_captures_is_slower_and_has_no_figure(notebook, costs):
    (line,) = notebook.run("%%magpy --backend eager\ny = x.sin()").lines
    assert "slower than eager, with 100 ms on capturing" in line and "speed" not in line


def test_hits_that_were_never_timed_give_no_figure(notebook, costs):
    (line,) = notebook.run(LOOP.replace("eager", "eager --wait"), times=2).lines
    assert "200 hits" in line and "speed" not in line and "slower" not in line
    assert re.search(r"Time saved +n/a", notebook.run("%magpy_stats --text").stdout)


@pytest.mark.parametrize("clear_gain", [1e-9, 1e9], ids=["single turns", "batches"])
def test_hits_misses_and_timed_runs_add_up(notebook, monkeypatch, clear_gain):
    monkeypatch.setattr(trials, "CLEAR_GAIN", clear_gain)
    notebook.run("layers = torch.nn.Sequential(*(torch.nn.Identity() for _ in range(50)))")
    loop = "%%magpy --backend eager\nfor _ in range(200): y = layers(x).cos()"
    (line,) = notebook.run(loop).lines
    hits, timed = re.search(r"(\d+) hits · 2 misses · 0 breaks · (\d+) runs timed", line).groups()
    assert int(hits) + 2 + int(timed) == 200


@pytest.mark.parametrize(
    ("timing", "hit", "is_compiling", "speed_up"),
    [
        (Timing(gap=3, doubt=0, hit=1), 1, False, 4),
        (Timing(gap=2, doubt=0, hit=2), 1, False, 4),  # A faster tier has arrived.
        (Timing(gap=3, doubt=3, hit=1), 1, False, None),
        (Timing(gap=-0.2, doubt=0.3, hit=1, do_sizes_vary=True), 1, False, None),
        (Timing(gap=0, doubt=0, hit=2), 1, False, None),  # Or the machine has got faster.
        (Timing(gap=3, doubt=0, hit=1), 8, False, None),  # Or slower.
        (Timing(gap=3, doubt=0, hit=1), 8, True, 0.5),
        (Timing(gap=2, doubt=0, hit=2, do_sizes_vary=True), 1, False, 2),
        (Timing(gap=2, doubt=0, hit=2, do_sizes_vary=True), 0.1, False, None),
        (Timing(gap=1, doubt=0, hit=0.1, is_on_gpu=True), 1, False, 2),
    ],
)
def test_a_figure_is_given_only_where_it_is_sound(timing, hit, is_compiling, speed_up):
    assert timing.gain(10, 10 * hit, is_compiling).speed_up(10 * hit) == speed_up


def test_costs_that_nothing_has_timed_withhold_a_gain_and_never_a_loss():
    gain = Gain(saved=2, scaled=2, timed_hits=10)
    assert [gain._replace(worker=worker).speed_up(10) for worker in (1, 3)] == [1.2, None]
    costly = gain._replace(capturing=5)
    assert costly.speed_up(10) is None and costly.is_loss(10)


def test_all_costs_count_toward_breaking_even():
    gain = Gain(
        saved=2, scaled=2, timed_hits=10, capturing=0.25, waiting=1.75, missing=1, preparing=1
    )
    assert (gain.speed_up(4), gain.hits_to_break_even()) == (0.5, 10)


def test_a_cell_whose_loop_has_lost_runs_as_it_was_written_until_a_pause(notebook, costs, clock):
    costs["hit"] = 0.05
    cell = "%%magpy --backend eager\nfor _ in range(40):\n    y = x * 2"

    def stops():
        before = sum(point.turns for point in session._driver.points._points.values())
        (line,) = notebook.run(cell).lines
        return sum(point.turns for point in session._driver.points._points.values()) - before, line

    *_, (count, line) = [stops() for _ in range(4)]
    assert count == 0 and notebook.variables["y"].equal(notebook.variables["x"] * 2)
    assert "no faster than plain Python" in line
    clock.now += 1
    assert stops()[0] > 1
