"""Calls of the standard library that training frameworks make in the middle of a step."""

import json
import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import Pair, check, counts

SETUP = "import copy, importlib.util, json, sys, weakref\n"


def program(*lines, setup=""):
    """The lines come between two tensor ops, so a cut among them is a break."""
    body = "".join(f"    {line}\n" for line in ("h = x * 2", *lines))
    return f"{SETUP}{setup}\ndef run():\n{body}    return h + 1, seen\n"


@pytest.mark.xfail(
    sys.version_info >= (3, 15), reason="its ExitStack calls inspect.getattr_static", strict=True
)
def test_an_exit_stack_inside_a_training_step():
    Pair("""
        net = nn.Linear(4, 1)
        optimiser = torch.optim.SGD(net.parameters(), 0.1)
        log = []
        @contextlib.contextmanager
        def noted(name):
            log.append(name)
            try:
                yield name
            finally:
                log.append("end of " + name)
        def run():
            with contextlib.ExitStack() as stack:
                stack.enter_context(noted("outer"))
                stack.enter_context(noted("inner"))
                loss = net(x).sum()
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
    """).run().expect(hits=2)


def test_an_exit_stack_that_a_cut_leaves_open():
    lines = (
        "seen = []",
        "with contextlib.ExitStack() as stack:",
        "    stack.push(lambda *error: seen.append(error))",
        "    os.getcwd()",
    )
    check(program(*lines), graphs=2, breaks=1)


@pytest.mark.parametrize("call", ["sys.exc_info()[0]", "type(sys.exception())"])
def test_the_exception_in_hand(call):
    lines = f"seen = [{call}]", "try: {}['key']", f"except KeyError: seen.append({call})"
    check(program(*lines, f"seen.append({call})"))


def test_an_exception_that_a_caller_has_in_hand():
    pair = check(program("seen = sys.exc_info()[0]"))
    try:
        raise KeyError
    except KeyError:
        pair.run(2)
    assert pair.jitted.wrap(pair.jitted.names["run"])()[1] is None


@pytest.mark.parametrize("limit", [None, 0, 2])
def test_a_new_deque(limit):
    lines = (
        f"queue = collections.deque([1, h], maxlen={limit})",
        "queue.append(h.sin()); queue.appendleft(4); queue.append(queue)",
        "seen = [queue, len(queue), queue and queue.popleft()]",
        "try: seen.append(queue.pop())",
        "except IndexError: pass",
        "queue.append(5)",
    )
    pair = Pair(program(*lines)).run().expect(hits=2)
    assert pair.jitted.wrap(pair.jitted.names["run"])()[1][0].maxlen == limit


@pytest.mark.parametrize("limit", [None, 0, 1, 5])
def test_appending_to_a_deque_from_outside(limit):
    lines = "seen = [len(queue)]", "queue.append(h); queue.append((1, [2]))", "seen += [len(queue)]"
    pair = Pair(program(*lines, setup=f"queue = collections.deque(maxlen={limit})"))
    pair.run(6).expect(hits=5)
    pair.change("queue = collections.deque([1, 2, 3], 3)").run(2)


def test_a_deque_from_outside_is_read_after_its_appends():
    lines = "queue.append(len(queue))", "seen = sum(queue), queue[-1], queue.popleft()"
    Pair(program(*lines, setup="queue = collections.deque([7])")).run().expect(2, 2, 1)


def test_two_deques_that_become_one():
    lines = "first.append(1)", "seen = len(second)"
    pair = check(program(*lines, setup="first, second = collections.deque(), collections.deque()"))
    pair.change("second = first").run(2)


def test_a_finalizer_runs_when_a_deque_pushes_its_object_out():
    setup = """
class Noisy:
    def __del__(self): log.append("freed")
log, queue = [], collections.deque([1, 2], 2)"""
    pair = check(program("queue.append(3)", "seen = len(log)", setup=setup))
    pair.change("queue.append(Noisy())").run(3)


def test_settings_in_json(monkeypatch):
    monkeypatch.setenv("OPTIONS", '{"sizes": [1, 2.5, null], "name": {"a": true}}')
    pair = check(program("seen = json.loads(os.getenv('OPTIONS'))", "seen['more'] = h"))
    monkeypatch.setenv("OPTIONS", "{}")
    pair.run(2)
    monkeypatch.setenv("OPTIONS", "{")
    pair.run(2, raises=json.JSONDecodeError)


def test_a_search_for_a_package_is_repeated(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    lines = "found = importlib.util.find_spec('optional_extra')", "seen = found and found.name"
    pair = check(program(*lines))
    (tmp_path / "optional_extra.py").touch()
    sys.path_importer_cache.pop(str(tmp_path))
    pair.run().expect(hits=4)
    assert pair.jitted.wrap(pair.jitted.names["run"])()[1] == "optional_extra"


def test_a_search_that_asks_the_users_finder(monkeypatch):
    class Finder:
        def find_spec(self, name, *rest):
            if name == "optional_extra":
                print("asked")

    pair = check(program("seen = importlib.util.find_spec('optional_extra')"))
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, Finder()])
    pair.run().expect(hits=4, graphs=3, breaks=1)


SHARED = """
class State:
    shared = {"count": 0}
    def __init__(self):
        self.lost = 1
        self.old, self.__dict__ = None, self.shared
        self.count += 1
"""


def test_objects_that_share_their_attributes():
    lines = "a, b = State(), State()", "seen = a, b, a.count, hasattr(a, 'lost'), State.shared"
    check(program(*lines, setup=SHARED))


def test_the_attributes_that_an_object_had_before():
    lines = (
        "a = Box(); a.first = h; old = a.__dict__",
        "a.__dict__ = new = {'second': 2}; a.third = 3; old['fourth'] = 4",
        "seen = old, a, new",
    )
    check(program(*lines, setup="class Box: pass"))


WEAK = """
class Box: scale = 2
owner = [Box()]
reference = weakref.ref(owner[0])
"""


def test_a_weak_reference_to_what_the_run_has_not_read():
    lines = "global last", "last = h", "seen = reference().scale, reference() is reference()"
    pair = check(program(*lines, setup=WEAK + "last = x * 1"))
    pair.change("owner[0].scale = 3").run(2)


def test_a_weak_reference_whose_owner_the_run_comes_to_drop():
    lines = "global spare", "seen = [reference() is None]", "spare = []"
    pair = check(program(*lines, "seen += [reference() is None]", setup=WEAK + "spare = []"))
    for _ in range(3):
        pair.change("spare = [Box()]; reference = weakref.ref(spare[0])").run(1)


@pytest.mark.parametrize(
    ("target", "holder", "drop"),
    [
        ("x + 1", "_target[:2]", "_holder = None"),
        ("x + 1", "_target * torch.ones(4, requires_grad=True)", "_holder = None"),
        ("np.ones(4)", "_target[:2]", "_holder = None"),
        ("np.ones(4)", "torch.from_numpy(_target)", "_holder = None"),
        ("Box()", "np.array([_target])", "_holder = None"),
        ("Box()", "{_target}", "_holder.discard(_weak())"),
        ("Box()", "{(_target, 1): 2}", "del _holder[_weak(), 1]"),
    ],
)
def test_a_weak_reference_whose_target_is_held_as_a_key_or_natively(target, holder, drop):
    setup = f"import numpy as np\nclass Box: pass\n_target = {target}\n_weak = weakref.ref(_target)"
    pair = Pair(program("global _holder", drop, "seen = _weak() is None", setup=setup))
    for _ in range(3):
        pair.change(f"_holder = {holder}").run(1)
    assert counts()["hits"] >= 2
    pair.change(f"_holder, _target = {holder}, None").run(1)


def test_a_write_to_a_class_that_comes_to_be_immutable():
    pair = check(program("cls.n = seen = 1", setup="class cls: pass"))
    pair.change("cls = collections.deque").run(1, raises=TypeError)


def test_comparing_methods():
    setup = "class Box:\n def f(self): pass\n def g(self): pass\na, b = Box(), Box()\nkept = a.f"
    pair = check(program("seen = a.f == kept, a.f != a.g, b.f == kept, kept == 1", setup=setup))
    pair.change("kept = b.f").run(2)


SETTINGS = """
def scale(value, by): return value * by
@dataclasses.dataclass
class Settings:
    name: str
    size: int
    sizes: list
pair = ([1], 2)
settings = Settings("first", 1000, [3])
settings.scale, settings.pairs = functools.partial(scale, [4], by=2), [pair, pair]
"""


def test_a_deep_copy_whose_memo_holds_the_fields():
    lines = (
        "memo = {id(value): value for value in (settings.name, settings.size, settings.sizes)}",
        "made = copy.deepcopy(settings, memo)",
        "del memo",
        "seen = made, made.scale(), made.scale.args, made.scale.keywords",
    )
    pair = check(program(*lines, setup=SETTINGS))
    made = pair.jitted.wrap(pair.jitted.names["run"])()[1][0]
    assert made.pairs[0] is made.pairs[1]
    assert made.scale() == [4, 4]
    pair.change("settings.name = 'second'; settings.pairs[1] = ([1], 2)").run(2)


def test_annotations_of_a_class_are_read_unless_python_computes_them_on_demand():
    is_lazy = sys.version_info >= (3, 14)
    source = program("seen = Settings.__annotations__", setup=SETTINGS)
    check(source, graphs=1 + is_lazy, breaks=int(is_lazy))


@pytest.mark.parametrize(
    "use", ["len(memo)", "key in memo", "id(name) in memo", "[*memo] == [key]"]
)
def test_a_dict_that_is_keyed_by_the_address_of_text(use):
    source = program("memo = {}", "memo[id(name)] = name", f"seen = {use}", setup="name = 'a b'")
    pair = Pair(source.replace("key", "_key") + "_key = id(name)").run()
    pair.expect(hits=2, graphs=2, breaks=1)


COUNTED = """
class Layer: calls, last = 0, None
class Special(Layer): pass
class Other: calls = 7
layer, special = Layer(), Special()
"""


def test_a_write_to_a_class():
    lines = (
        "Layer.calls += 1; type(layer).calls += 1; Layer.last = [h]; Layer.fresh = 1",
        "seen = layer.calls, Other.calls, Layer.last, layer.fresh",
    )
    pair = Pair(program(*lines, setup=COUNTED)).run(4).expect(hits=3)
    pair.change("Other = Layer").run(2)
    pair.change("kept = Special.calls, Special.last")


@pytest.mark.parametrize("read", ["special.calls", "vars(Layer)['calls']", "special.inherited()"])
def test_other_ways_to_what_was_written_to_a_class(read):
    setup = COUNTED + "Special.inherited = lambda self: super(Special, self).calls"
    check(program("Layer.calls += 1", f"seen = {read}", setup=setup), graphs=2, breaks=1)


def test_a_write_to_a_class_whose_namespace_is_in_hand():
    lines = "view = vars(Layer)", "Layer.calls = view['calls'] + 1", "seen = view['calls']"
    check(program(*lines, setup=COUNTED), graphs=2, breaks=1)


def test_each_thread_has_its_own_attributes():
    lines = "_local.n = getattr(_local, 'n', 0) + 1", "seen = _local.n, threading.current_thread()"
    pair = Pair(program(*lines, setup="import threading\n_local = threading.local()"))
    pair.run(4).expect(hits=2)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(pair.run).result()
    assert pair.jitted.names["_local"].n == 4
    pair.run(1)


def test_a_local_whose_class_sets_it_up():
    setup = "import threading\nclass Own(threading.local):\n def __init__(self): self.n = 1"
    check(program("seen = _own.n", setup=setup + "\n_own = Own()"), graphs=2, breaks=1)


LOGGED = """
import logging
_log = logging.Logger("training", logging.INFO)
_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter("%(levelname)s %(funcName)s:%(lineno)d %(message)s"))
_log.addHandler(_handler)
_log.isEnabledFor(10), _log.isEnabledFor(20), _log.isEnabledFor(30)
step = 0
"""


def logged(*lines):
    return Pair(program("global step", "step += 1", *lines, "seen = None", setup=LOGGED))


def test_log_messages_come_in_their_place(capsys, monkeypatch):
    monkeypatch.setattr(logging.Logger, "warning_once", lambda *_: None, raising=False)
    lines = (
        "_log.debug('hidden'); _log.info('step %d: %.1f', step, h.sum().item())",
        "_log.warning(f'100% of {step}')",
    )
    logged(*lines).run().expect(hits=2)
    shown = capsys.readouterr().err.splitlines()
    assert len(shown) == 12
    assert shown[8:10] == shown[10:]
    assert shown[-2].startswith("INFO run:") and shown[-2].endswith(" step 3: 12.0")


@pytest.mark.parametrize(
    "change",
    [
        "_log.addFilter(lambda record: print(step))",
        "_handler.addFilter(lambda record: print(step))",
        "_handler.emit = lambda record: print(step)",
        "_log.addHandler(type('Own', (logging.Handler,), {'emit': lambda *_: print(step)})())",
    ],
)
def test_a_message_that_runs_the_users_code(change):
    pair = logged("_log.info('text')", "step += 1").run().expect(hits=2)
    pair.change(change).run()
    assert counts()["breaks"] == 1


@pytest.mark.parametrize("is_patched_at_capture", [True, False])
@pytest.mark.parametrize(
    "method",
    "Logger.callHandlers Logger.findCaller Filterer.filter Handler.handle StreamHandler.emit "
    "Formatter.format PercentStyle.format LogRecord.getMessage".split(),
)
def test_a_message_runs_a_patched_method_in_its_place(method, is_patched_at_capture, monkeypatch):
    pair = logged("_log.info('text')", "step += 1")
    if not is_patched_at_capture:
        pair.run().expect(hits=2)
    owner, name = getattr(logging, method.split(".")[0]), method.split(".")[1]
    original = getattr(owner, name)

    def patched(*args, **kwargs):
        print(sum(side.names["step"] % 2 for side in (pair.plain, pair.jitted)))  # 1 in mid-run
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, patched)
    pair.run()
    assert counts()["breaks"] == 1


def test_a_message_after_a_change_to_its_handler(capsys):
    logged("_handler.level = 30", "_log.info('hidden')", "_handler.level = 0").run()
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "setting", ["logging.StreamHandler.terminator", "_handler.formatter._style._fmt"]
)
def test_a_message_after_a_change_to_its_format(capsys, setting):
    change = f"old, {setting} = {setting}, '<changed>'"
    logged(change, "_log.info('text')", f"{setting} = old").run()
    assert counts()["hits"] == 2 and capsys.readouterr().err.count("<changed>") == 6


def test_messages_below_the_level():
    lines = "logging.getLogger('a.b').debug('a')", "_adapter.log(5, 'b')", "seen = None"
    setup = "import logging\n_adapter = logging.LoggerAdapter(logging.getLogger('a.b'))\n"
    check(program(*lines, setup=setup + "_adapter.debug(''); _adapter.log(5, '')"))


@pytest.mark.parametrize(
    "expression",
    [
        "json.dumps({'step': step, 'loss': h.sum().item(), 'sizes': h.shape}, indent=1)",
        "os.path.basename(os.path.join('runs', f'{step}.pt'))",
        "sys.version_info >= (3, 8), sys.version_info < (3,)",
        "{tuple(h.shape), (4,)}.pop()",
    ],
)
def test_small_helpers(expression):
    check(program("global step", "step += 1", f"seen = {expression}", setup="step = 0"))


@pytest.mark.parametrize(
    ("expression", "breaks"),
    [
        ("pickle.dumps({})", 0),
        ("pickle.dumps({'upper': False, 'sizes': [1, 2.5, None], 'key': (word, b'a')}, 2)", 0),
        ("pickle.dumps([word, other])", 1),
        ("pickle.dumps(torch.float32)", 1),
        ("[name for name, _ in sorted({'b': h, word: nn.ReLU}.items())]", 0),
        ("[name for _, name in sorted([(1, 'b'), (0, 'c'), (1, 'a')], reverse=True)]", 0),
    ],
)
def test_keys_of_caches(expression, breaks):
    setup = "import pickle\nword = other = 'text'"
    pair = Pair(program(f"seen = {expression}", setup=setup)).run()
    pair.expect(hits=2, graphs=1 + breaks, breaks=breaks)
    pair.change("other = ''.join(['te', 'xt'])").run().change("word = 'a'").run()


def test_asking_nvml_for_devices(monkeypatch):
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    check(program("seen = torch.cuda.is_available(), torch.cuda.device_count()"))


def test_attributes_through_a_weak_proxy():
    setup = WEAK + "Box.twice = lambda self, t: t * self.scale\n_proxy = weakref.proxy(owner[0])"
    pair = check(program("seen = _proxy.twice(h), getattr(_proxy, 'absent', 1)", setup=setup))
    pair.change("owner[0].scale = 3").run(2)
    pair.change("owner.clear()").run(2, raises=ReferenceError)
