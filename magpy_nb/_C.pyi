"""The native extension. A suspended frame is a list, laid out as `trace.frames` describes."""

from collections.abc import Callable, Iterable
from types import CodeType, GeneratorType
from typing import Any, TypeVar

from magpy_nb.ir.specs import TensorSpec, Varies
from magpy_nb.ir.steps import Kind

_Function = TypeVar("_Function", bound=Callable[..., Any])

MISSING: Any  # an empty slot or an absent key
LEFT: Any  # what `resume` returns when the frames left through a probe

# (driver, options, option_bits). The hook calls driver(frames, options) for each region.
Context = tuple[Callable[..., Any], Any, int]

class Probe:
    """A constant in probed code. Its truth test suspends the frame, if it is active."""

    index: int
    depth: int
    is_loop: bool
    header: int
    last: int
    active: int
    skips: int
    def sleep(self, seconds: float, /) -> None:
        """So long, its region runs with the hook off, under options that the account rules."""

class Site:
    """What is known of one code object. Subclasses supply `make_layout` and `make_bare_layout`."""

    treatment: int
    may_loop: bool
    routine: Any
    entry: Probe | None
    layout: tuple[Any, ...] | None
    armed: Context | None

class Watcher:
    """A view of one live frame. Its subclass has a `monitor`, which gets the events."""

    attached: bool
    hooks_callees: bool
    awaits_end: bool
    def read_stack(self, position: int, /) -> Any: ...
    def read_frame(self, index: int, depth: int, /) -> list[Any]: ...

class Step:
    """One call of a trace. Each argument is another step, or else a constant."""

    kind: Kind
    function: Any
    args: tuple[Any, ...]
    note: Any  # the user's name for a read, or what a guard expects
    late: bool  # whether it has to wait for the graph, as it does if an argument has to
    # For a tensor: its metadata, and the step whose memory it is a view of.
    spec: TensorSpec | None
    base: Step | None
    varies: Varies
    def __init__(
        self, kind: Kind, function: Any, args: tuple[Any, ...], note: Any = None, /
    ) -> None: ...
    @property
    def owner(self) -> Step:
        """Its base, or else itself."""

def set_unvarying(varies: Varies, /) -> None:
    """What a new step's `varies` is."""

def place_steps(roots: Iterable[Step], places: dict[Step, int], steps: list[Step], /) -> None:
    """Append each that has no place yet, after those that it needs."""

def encode_steps(
    steps: list[Step], actions: bytes, places: dict[Step, int], result: Any, /
) -> tuple[tuple[Any, ...], bytes, int]:
    """A program's constants, its words and the register of its result."""

class Program:
    """Both methods return (-1, result), or the step that failed and its first argument."""

    guard_steps: int  # how many still run, now that a memo may stand for the others

    def __init__(
        self, constants: tuple[Any, ...], words: bytes, guards_end: int, commit: int, result: int, /
    ) -> None: ...
    def run(self, frames: list[Any], graph: Any, /) -> tuple[int, Any]: ...
    def check(self, frames: list[Any], /) -> tuple[int, Any]: ...

class Schedule:
    """Calls on registers: the constants, the inputs, and then one for each step's result."""

    def __init__(
        self,
        constants: tuple[Any, ...],
        inputs: int,
        results: int,
        words: bytes,
        first_write: int,
        first_undo: int,
        first_unpolled: int,
        /,
    ) -> None: ...
    def run(self, *inputs: Any) -> Any:
        """The last step's result. It does nothing, and gives None, while any schedule runs."""

class Loop:
    """A float32 formula. The target comes first, and each source is an address or a number."""

    def __init__(
        self, formula: str, rows: int, columns: int, places: tuple[tuple[int, ...] | None, ...], /
    ) -> None:
        """A place is an offset and the strides of rows and columns, or None for a number."""
    def __call__(self, target: int, /, *sources: float) -> None: ...

MAX_PRODUCT_BLOCK: int

class Product:
    """Of float32 matrices: the result is a start, plus each block's sum along the depth in turn."""

    def __init__(
        self,
        sizes: tuple[int, int, int, int],
        places: tuple[tuple[int, ...], ...],
        block: int,
        threads: int,
        team: tuple[int, int],
        lanes: int = ...,
        /,
    ) -> None:
        """The sizes are those of the batch, the rows, the depth and the columns.

        A place is an offset and three strides. It takes at most so many `threads`, by the addresses
        of `GOMP_parallel` and `omp_get_max_threads`. No vector holds more floats than `lanes`.
        """
    def __call__(self, result: int, start: int, left: int, right: int, /) -> None:
        """It raises `FloatingPointError` while the thread flushes denormal numbers."""

def max_pool(
    team: int, planes: int, down: tuple[int, ...], across: tuple[int, ...], /, *addresses: int
) -> None:
    """An axis is its size, and that of the results, the window, the stride and the padding.

    The addresses are those of the source, the values and the indices.
    """

def draw_bernoulli(generator: Any, address: int, count: int, p: float, /) -> bool:
    """Into float32 values. If it gives False, the generator has not moved on its account."""

def bytes_at(address: int, size: int, /) -> bytes: ...
def copy_memory(target: int, source: int, size: int, /) -> None: ...

# The hook.
def set_describer(describe: Callable[[CodeType], Site], /) -> None: ...
def set_debt(seconds: float, /) -> None:
    """So long, code that has no layout yet and no loop is no region, where the account rules."""

def set_scouting(seconds: float, /) -> None:
    """The same, with a deadline of its own."""

def site_of(code: CodeType, /) -> Site: ...
def call_hooked(context: Context, function: Any, args: Any, kwargs: Any, /) -> Any: ...
def set_armed(armed: bool, /) -> bool: ...
def is_installed() -> bool: ...
def is_outermost() -> bool:
    """Whether the running driver has a cell's own frame, or a compiled function's."""

def is_debugged() -> bool: ...
def ignore_monitors(wanted: bool, /) -> bool: ...
def suspensions() -> int:
    """Changes if the hook is out at any time, for another thread's deep recursion."""

def thread_switches() -> int: ...
def release_events() -> None: ...

# Stepping.
def set_up_stepping(*classes_and_constants: Any) -> None: ...
def execute(recorder: Any, frame: Watcher, index: int, /) -> None:
    """Apply the instruction to the frame's shadows."""

def top_agrees(frame: Watcher, /) -> bool:
    """Whether the last shadow on its stack fits the real value there."""

# Signals. They wait while the driver or a watcher runs.
class Abandoned(BaseException):
    """A signal is waiting, so the work at hand is to be undone, and left to the interpreter."""

def has_interrupt() -> bool: ...
def poll_interrupt() -> None:
    """Raise `Abandoned` if SIGINT is waiting for the driver or a watcher."""

def poll_signals() -> None:
    """The same, for any signal."""

def set_trace_open(is_open: bool, /) -> None:
    """While a trace is open, signals wait for the frames that it watches too."""

def postpone(exception: BaseException, /) -> bool:
    """Raise it in the user's frames, as a handler would. False unless signals are waiting."""

def undisturbed(function: _Function, /) -> _Function:
    """No handler runs in it. Only beneath the driver do its polls raise. It takes no keywords."""

def interruptible(function: _Function, /) -> _Function:
    """Handlers run within it, whoever calls it. It takes no keywords."""

# Resuming.
def resume(
    frames: list[Any],
    watchers: tuple[Watcher, ...] | None,
    hooked: bool | Probe | None,
    at_probe: bool,
    /,
) -> Any:
    """With `hooked=None` their code has no probes either, so they run to their end.

    With a loop's probe, the hook is off and other probes are passed by, until the loop is left.
    """

def refill_generator(new: GeneratorType[Any, Any, Any], unit: int, slots: list[Any], /) -> None: ...

# Reads. Those that can find nothing return MISSING.
def item_at(sequence: Any, position: int, /) -> Any: ...
def dict_entry(mapping: Any, key: Any, /) -> Any: ...
def class_entry(cls: type, name: str, /) -> Any: ...
def inherited_entry(cls: type, start: type, name: str, /) -> Any: ...
def instance_dict(instance: Any, /) -> Any: ...
def cell_content(cell: Any, /) -> Any: ...
def field(instance: Any, descriptor: Any, /) -> Any: ...
def passes_check(
    check: Callable[..., bool], classes: tuple[type, ...], is_nested: Any, /, *tensors: Any
) -> bool: ...
def cached_result(lru_cache: Any, args: tuple[Any, ...], /) -> Any: ...
def type_of(instance: Any, /) -> type: ...
def class_name(cls: type, /) -> str: ...
def is_subtype(cls: type, base: type, /) -> bool: ...
def native_base(cls: type, /) -> type: ...
def size_of(container: Any, /) -> int: ...
def make_list(*items: Any) -> list[Any]: ...
def make_tuple(*items: Any) -> tuple[Any, ...]: ...
def call_with_keywords(function: Any, names: tuple[str, ...], /, *args: Any) -> Any: ...

# Checks.
def is_same(value: Any, other: Any, /) -> bool: ...
def is_present(value: Any, /) -> bool: ...
def is_falsy(value: Any, /) -> bool: ...
def has_type(value: Any, cls: type, /) -> bool: ...
def is_equal(value: Any, constant: Any, /) -> bool: ...
def is_routine(code: Any, routine: Any, /) -> bool: ...
def are_distinct(*objects: Any) -> bool: ...
def are_disjoint(written: int, /, *addresses_and_sizes: int) -> bool: ...
def dies_quietly(*values: Any) -> bool: ...
def has_text_keys(mapping: dict[Any, Any], /) -> bool: ...
def construct_natively(cls: type, slots: tuple[Any, ...], defaults: tuple[Any, ...], /) -> None: ...
def untrack(*objects: object) -> None: ...
def reachable_bytes(array_types: tuple[type, ...], /, *objects: Any) -> int: ...
def may_have_hooks(tensor_class: type, offsets: bytes, /, *tensors: Any) -> bool: ...
def accumulator_addresses(tensor_class: type, offsets: bytes, /, *tensors: Any) -> bytes: ...
