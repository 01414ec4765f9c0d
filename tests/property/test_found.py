"""Corners where a model of a builtin could differ from the builtin. Each is one small program."""

import pytest
from harness import Pair

HELPERS = """
def failing(*items):
    yield from items
    raise KeyError
def fail_at_two(number):
    if number == 2: raise KeyError
    return [number]
class Failing:
    def __iter__(self): return failing(1)
class Stuttering:
    count = 0
    def __iter__(self): return self
    def __next__(self):
        self.count += 1
        if self.count == 2: raise StopIteration
        return self.count
class Clearing:
    def __eq__(self, other): return a.clear()
class Odd(set):
    def __iter__(self): return iter([9])
odd, outside, suppress = Odd({1}), {0, 1}, contextlib.suppress(KeyError)
"""


def replay(body, afterwards="pass", hits=2, graphs=1, breaks=0):
    """The globals `a` and `b` outlive each call. The tensor work is last, so a cut is no break."""
    lines = "".join(f" {line}\n" for line in body.splitlines())
    pair = Pair(f"{HELPERS}\na = b = None\ndef run():\n global a, b\n{lines} return x * 2")
    for _ in range(3):
        pair.run(1).change(afterwards)
    return pair.expect(hits, graphs, breaks)


@pytest.mark.parametrize(
    "body",
    [
        "a = {}; a.update((key, len(a)) for key in 'bcd')",
        "a = collections.OrderedDict(); a.update((key, len(a)) for key in 'bcd')",
        "a = set(); a.update(len(a) for _ in 'bcd')",
        "a = {}\nwith suppress: a.update(failing((1, 2)))",
        "a = set()\nwith suppress: a.update(failing(1))",
        "a = []\nwith suppress: a.extend(Failing())",
        "a = [1, 2, 3]; b = max(a, key=lambda item: a.pop())",
        "a = [1, 2, 3]; a[-1:] = (a.pop() for _ in range(2))",
        "a = [Clearing(), Clearing(), 1]; b = 1 in a",
        "a = [Clearing(), Clearing(), 1]; b = a.count(1)",
        "a = [Clearing(), Clearing()]; b = a == [1, 2]",
    ],
)
def test_items_are_taken_one_at_a_time(body):
    replay(body)


@pytest.mark.parametrize("method", ["isdisjoint", "intersection", "issuperset", "issubset"])
def test_set_method_may_stop_early(method):
    replay(f"it = iter([1, 2, 3]); a = {{1}}.{method}(it); b = list(it)")


@pytest.mark.parametrize("use", ["set(odd)", "{2} | odd", "sorted(odd)"])
def test_set_with_an_iterator_of_its_own(use):
    replay(f"a = {use}")


@pytest.mark.parametrize(
    "iterator",
    [
        "itertools.islice(Stuttering(), 5)",
        "itertools.islice(map(fail_at_two, [1, 2, 3]), 3)",
        "itertools.chain.from_iterable(map(fail_at_two, [1, 2, 3]))",
        "itertools.chain(Failing(), [2])",
        "itertools.chain.from_iterable(map(range, Stuttering()))",
    ],
)
def test_iterator_lets_go_of_a_source_that_ends_or_raises(iterator):
    replay(f"it = {iterator}\nwith suppress: list(it)\na = list(it)")


@pytest.mark.parametrize(
    "body, afterwards",
    [
        ("a = [1, 2]; it = iter(a); next(it); a.append(it)", "print(len(list(a[-1])))"),
        ("a = {1: 2, 3: 4}; it = iter(a); a[3] = it", "print(list(a[3]))"),
        ("a = [1, 2]; b = iter(a); next(b); next(b); a.clear()", "a += 7, 8, 9; print(list(b))"),
    ],
)
def test_iterator_that_no_replay_can_position_is_left_to_python(body, afterwards):
    replay(body, afterwards, hits=0, graphs=0, breaks=1)


def test_exhausted_iterator_escapes_exhausted():
    replay("a = {1: 2}; b = iter(a); list(b)", "a[3] = 4; print(list(b))")


@pytest.mark.parametrize(
    "body, afterwards",
    [
        ("a = set(); a.add(8); a.add(0); a.discard(8)", "a.update([16, 8]); print(*a)"),
        ("outside.update([8, 16]); outside.remove(8); outside.add(24)", "print(*outside)"),
        ("outside.clear(); outside.update([9, 8, 17])", "print(*outside)"),
    ],
)
def test_set_has_the_order_that_its_history_gives(body, afterwards):
    replay(body, f"{afterwards}; outside = {{0, 1}}")


@pytest.mark.parametrize("copy", ["t[:]", "t + ()", "() + t", "t * 1"])
def test_copy_of_a_tuple_is_that_tuple(copy):
    replay(f"t = 1, []; a = t, {copy}", "assert a[0] is a[1]")


def test_copy_of_a_frozenset_is_that_frozenset():
    replay("a = frozenset([1, 2]); b = frozenset(a)")


@pytest.mark.parametrize("symbol", ["|=", "&=", "-="])
def test_set_is_changed_in_place_with_no_break(symbol):
    replay(f"y = x + 1; s = t = {{1, 2, 3}}; s {symbol} set([3, 4]); a = sorted(t), s is t")


def test_extreme_with_a_default():
    replay("a = max([], default=3), min(iter([2, -1]), key=abs, default=0), max([1], default=2)")


@pytest.mark.parametrize("cls", ["set", "collections.abc.Set", "list"])
def test_weak_proxy_is_of_its_targets_class(cls):
    pair = Pair("import weakref\n_target = set()\n_proxy = weakref.proxy(_target)")
    pair.change(f"def run(): return isinstance(_proxy, {cls}), x * 2").run().expect(hits=2)


def test_length_from_a_package_whose_name_starts_with_torch_is_asked_for():
    pair = Pair("""
        _source = "class Sized:\\n def __len__(self): return asked.append(1) or 1"
        exec(compile(_source, torch.__path__[0] + "other/sized.py", "exec"))
        Sized.__iter__ = lambda self: iter([1])
        asked, sized = [], Sized()
        def run(): return list(sized), x * 2
    """)
    pair.run().expect(hits=2)
