"""Python that is followed whole: each program is one graph, captured once and replayed twice."""

import pytest
from harness import check

PROGRAMS = {
    "arguments": """
        def mix(a, /, b, *rest, scale=2.0, **extra):
            return (a + b + sum(rest)) * scale, extra
        def run():
            return mix(x, b=x), mix(*[x, x, x], **{"scale": 3, "a": 1})
    """,
    "closures": """
        def run():
            total = x
            def add(t, times=2, *, sign: int = 1):
                nonlocal total
                total = total + t * times * sign
                return add
            return add(x)(x), total
    """,
    "comprehensions": """
        def run():
            late = [lambda: x * i for i in range(3)]
            return [f() for f in late], {k: x + k for k in (1, 2)}, {k % 2 for k in range(5)}, late
    """,
    "unpacking": """
        def run():
            a, (b, *c), *d = x, x.unbind(), 1, 2
            rows, = x.shape
            return [*c, a + b, *d, rows], {**{"a": a}, "b": b}
    """,
    "short circuits": """
        flag, name = None, ""
        def run():
            return (flag or x) * 2, name and x, not name, 1 < len(x) <= 4, flag is not None
    """,
    "text": """
        step, name = 3, "net"
        def run():
            parts = f"{name!r}:{step:03d}/{x.shape}".upper().split(":")
            return x * len(parts), "%s-%d" % (name, step), ".".join(p for p in parts)
    """,
    "list methods": """
        def run():
            items = [x, x + 1] * 2
            items.insert(1, 7); items.reverse(); items[0] = None; del items[1]
            items += [items.pop()]; items[1:2] = [8, 9]; numbers = [3, 1, 2]; numbers.sort()
            return items, numbers.index(2), numbers == [1, 2, 3], items[::-1], 3 in numbers
    """,
    "dict methods": """
        def run():
            table = dict(a=x * 2, b=1); table.update({"c": 2}, d=3); del table["b"]
            table.setdefault("b", 4); gone = table.pop("c"); copy = table.copy() | {"e": gone}
            return table, copy, list(table.items()), "a" in table.keys(), dict.fromkeys("xy", 0)
    """,
    "sets": """
        kinds = {"a", "b"}
        def run():
            seen = {3, 1}; seen.add(2)
            return x * len(kinds - {"a"}), sorted(seen | {9}), "a" in kinds, 3 in {1, 2, 3}, seen
    """,
    "iterators": """
        def run():
            pairs = zip(reversed([x, x + 1]), itertools.chain([1], (2,)), strict=True)
            kept = filter(None, map(lambda p: p[0], enumerate(pairs, 1)))
            return list(kept), list(itertools.islice(itertools.repeat(x), 2)), max(3, len(x))
    """,
    "sums of tensors": """
        def run():
            return sum(x * k for k in range(3)), sum([x, x], x), sum([0.1, 0.2, 0.3])
    """,
    "generators": """
        def inner(t):
            received = yield t
            return received * 2
        def outer():
            result = yield from inner(x + 1)
            yield result
        def run():
            g = outer()
            return next(g), g.send(x), next(g, None), any(k > 1 for k in range(9))
    """,
    "exceptions": """
        class Refused(ValueError):
            pass
        def risky(table):
            try:
                return table["k"]
            except KeyError as error:
                raise Refused("no") from error
            finally:
                table["tried"] = True
        def run():
            table = {}
            try:
                risky(table)
            except (TypeError, ValueError):
                return x + 1, table
    """,
    "context managers": """
        trail = []
        @contextlib.contextmanager
        def span(name):
            trail.append(name)
            try:
                yield len(name)
            finally:
                trail.append("end")
        def run():
            with span("ab") as n, torch.no_grad(), contextlib.nullcontext():
                return x * n
    """,
    "classes": """
        class Base:
            rate = 2
            def __init__(self, t): self.t = t
            def value(self): return self.t * self.rate
            @classmethod
            def of(cls, t): return cls(t)
            @staticmethod
            def one(): return 1
        class Child(Base):
            def value(self): return super().value() + self.one()
            @property
            def twice(self): return self.t * 2
            @twice.setter
            def twice(self, t): self.t = t / 2
        def run():
            child = Child.of(x)
            child.twice = child.value()
            return child, child.twice, isinstance(child, int | Base), type(child).__name__
    """,
    "attribute hooks": """
        class Lazy:
            def __getattr__(self, name):
                if name == "absent":
                    raise AttributeError(name)
                return len(name)
            def __setattr__(self, name, value):
                object.__setattr__(self, "_" + name, value)
        class Doubled:
            def __get__(self, owner, cls): return owner.base * 2
        class Holder:
            base, doubled = 3, Doubled()
        lazy = Lazy()
        def run():
            lazy.t = x * lazy.abc * Holder().doubled
            return hasattr(lazy, "absent"), getattr(lazy, "absent", 5), "_t" in vars(lazy)
    """,
    "slots": """
        class Slotted:
            __slots__ = ("a", "b")
        outside = Slotted()
        def run():
            made = Slotted()
            made.a = outside.b = x + 1
            return made, hasattr(made, "b")
    """,
    "operators on objects": """
        class Money:
            def __init__(self, n): self.n = n
            def __add__(self, other): return NotImplemented
            def __radd__(self, other): return Money(other + self.n)
            def __eq__(self, other): return self.n == other.n
            def __len__(self): return self.n
            def __getitem__(self, k): return x[k]
            def __call__(self, t): return -t
        def run():
            m = 1 + Money(1)
            return m != Money(2), bool(m), m[1], m(x), (x + m).n
    """,
    "records": """
        Point = collections.namedtuple("Point", "a b")
        @dataclasses.dataclass
        class Output:
            t: torch.Tensor
            notes: list = dataclasses.field(default_factory=list)
        def run():
            point = Point(x + 1, b=2)
            groups = collections.defaultdict(list); groups["k"].append(point.b)
            space = types.SimpleNamespace(t=point.a)
            ordered = collections.OrderedDict(z=1, a=x.max(0).values)
            return point, Output(space.t), space, groups, ordered
    """,
    "enums": """
        class Mode(str, enum.Enum):
            FAST = "fast"
        class Level(enum.IntEnum):
            HIGH = 2
        mode = Mode.FAST
        def run():
            return x * Level.HIGH.value, mode == "fast", Level.HIGH > 1, {"fast": 1}[mode]
    """,
    "partials and caches": """
        @functools.cache
        def width(n):
            return n * 2
        def run():
            scaled = functools.partial(torch.mul, other=width(2))
            return scaled(x), functools.reduce(operator.mul, x.shape, 2), width.cache_info
    """,
    "context variables": """
        import contextvars
        _depth = contextvars.ContextVar("depth", default=0)
        def run():
            token = _depth.set(_depth.get() + 2)
            try:
                return x * _depth.get()
            finally:
                _depth.reset(token)
    """,
    "imports": """
        def run():
            import torch.nn
            from math import sqrt
            return torch.nn.functional.relu(x) / sqrt(len(x))
    """,
    "signatures": """
        import inspect
        def layer(a, b=1): pass
        def run():
            return x * len(inspect.signature(layer).parameters)
    """,
    "recursion": """
        tree = {"a": [x, (x + 1, None)]}
        def walk(node):
            if isinstance(node, dict):
                return {key: walk(value) for key, value in node.items()}
            if isinstance(node, (list, tuple)):
                return type(node)(walk(item) for item in node)
            return node if node is None else node * 2
        def run():
            return walk(tree)
    """,
    "short loops": """
        def run():
            y, n = x, 0
            while n < 3:
                n += 1
                for k in range(4):
                    if k == 1: continue
                    if k == 3: break
                    y = y + k
            return y
    """,
    "cycles": """
        class Node: pass
        def run():
            node, items = Node(), [x + 1]
            node.itself, node.items = node, items
            items.append(items)
            return node, vars(node)
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_is_one_graph(name):
    check(PROGRAMS[name])
