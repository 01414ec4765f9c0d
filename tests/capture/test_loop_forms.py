"""What Python 3.15 does otherwise: loops with no iterator, generator expressions, lazy imports."""

import sys

import pytest
from harness import Pair, check, counts

since_315 = pytest.mark.skipif(sys.version_info < (3, 15), reason="it is new in Python 3.15")


@pytest.mark.parametrize("items", ["[1, 2, 3]", "(1, 2, 3)", "'aéc'", "b'abc'"])
def test_a_loop_goes_on_after_a_cut_in_its_body(items):
    Pair(f"""
        import time
        def run():
            seen, y = [], x
            for item in {items}:
                y = y * 2
                time.time()
                seen.append((item, y + 1))
            return seen
    """).run(4)
    assert counts()["hits"] and counts()["breaks"]


def test_a_loop_keeps_its_place_in_a_list_that_shrinks_and_grows():
    Pair("""
        import time
        def run():
            items, seen, y = [0, 1, 2, 3], [], x
            for item in items:
                y = y * 2
                if item == 2:
                    items.clear()
                    time.time()
                    items += range(10, 16)
                seen.append(item)
            return seen, y + 1
    """).run(4)
    assert counts()["hits"]


def test_a_generator_expression_takes_its_iterator_when_it_is_made():
    check("""
        _kept = []
        class Noted:
            def __iter__(self):
                print("asked")
                return iter([1, 2])
        def run():
            first = (x * k for k in Noted())
            _kept.append(k for k in [3, 4])
            print("made")
            return sum(first)
    """).change("print([list(one) for one in _kept])")


@since_315
@pytest.mark.parametrize("use", ["x * _third", "x * 2, _third"])
def test_a_lazy_import_is_run_where_its_name_is_used(use):
    pair = Pair(f"def run(): return {use}")
    for hits in (2, 4):
        pair.change("lazy from colorsys import ONE_THIRD as _third").run(4)
        assert counts()["hits"] >= hits and not counts()["breaks"]


@since_315
def test_unpacking_in_comprehensions():
    check("""
        rows, tables = [[1, 2], (3,)], [{"a": 1}, {"b": 2}]
        def run():
            flat = [*row for row in rows], {*row for row in rows}, {**table for table in tables}
            return x * sum((*row for row in rows)), flat
    """)
