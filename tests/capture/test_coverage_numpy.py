"""NumPy on constants and shapes is folded. Arrays from outside are guarded or read again."""

import numpy as np
import pytest
from harness import Pair, check

SETUP = """
import numpy as np
m = torch.rand(3, 4)
_table = np.arange(6.0)
"""


def program(*lines):
    return SETUP + "def run():\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize(
    "expression",
    [
        "x / np.sqrt(m.size(1)) * np.prod(m.shape)",
        "x * np.array(m.shape).prod() + np.argmax([1, 3, 2])",
        "x.clamp(min=np.finfo(np.float32).eps)",
        "x * np.linalg.norm(np.ones((2, 2)), axis=0)[0]",
        "x.split(list(np.diff([0, 1, 4])))[1] * 2",
        "[x * v for v in np.linspace(0, 1, 3)]",
        "[x * a + b for a, b in np.eye(2, dtype=int)]",
        "x * int((np.float64(2) ** np.arange(3) > 1).sum())",
        "torch.from_numpy(np.array([1, 0, 0, 1]).astype(np.float32)) + x",
        "torch.from_numpy(np.triu(np.ones((2, 3)), k=1).T)",
        "torch.from_numpy(np.stack(np.meshgrid(np.arange(2), np.arange(3)), -1))",
        "torch.tensor(np.sqrt(2)), torch.tensor([np.log(2), 1]), torch.tensor([np.ones(2)] * 2)",
        "torch.Tensor(np.eye(2)), torch.LongTensor(np.arange(2)), torch.FloatTensor([np.log(2)])",
        "m[np.array([2, 0])], m[:, np.arange(2)]",
        "torch.as_tensor(_table[1:5] * 2 / _table.max(), dtype=torch.float32) + x",
        "x * _table.shape[0] * _table.ndim * (_table.dtype == np.float64)",
    ],
)
@pytest.mark.filterwarnings("ignore:Creating a tensor from a list")
def test_expressions(expression):
    check(program(f"return {expression}"))


def test_an_array_that_is_filled_in():
    check(
        program(
            "table = np.zeros((2, 4))",
            "even = table[:, ::2]",
            "for row in range(2): table[row] = np.arange(4) * row",
            "even += 1",
            "table[table > 2] *= 2",
            "return torch.from_numpy(table) + x",
        )
    )


def test_an_array_as_the_index_of_a_write():
    check(program("h = m * 2", "h[np.arange(3), np.arange(3)] = 0", "return h"))


def test_each_run_gets_a_tensor_of_its_own():
    check(program("return torch.from_numpy(np.ones(4)).add_(x)"))


def test_arrays_that_leave_are_new_and_share_as_in_eager():
    pair = Pair(program("whole = np.arange(4)", "_kept['a'] = whole, whole[::-2]", "return -x"))
    pair.change("_kept = {}")
    for _ in range(3):
        pair.run(1).change(
            "whole, part = _kept['a']; part += 5; got = whole.tolist(); del whole, part"
        )
    assert pair.jitted.names["got"] == [0, 6, 2, 8]
    pair.expect(hits=2)


def test_a_cut_finds_the_array_as_it_was():
    lines = "a = np.zeros(2)", "h = x * 2", "a[0] += 1", "os.getpid()", "a[0] += 1"
    Pair(program(*lines, "return h * a.sum()")).run().expect(hits=2, graphs=2, breaks=1)


@pytest.mark.parametrize(
    "change", ["a[0] = 5", "t.add_(1)", "np.add(a, 1, out=a)", "np.cumsum(a, 0, None, a)"]
)
def test_an_array_and_its_tensor_stay_one(change):
    lines = "a = np.ones(4)", "t = torch.from_numpy(a)", change, "return t * 2, a.tolist()"
    pair = Pair(program(*lines)).run(4)
    doubled, listed = pair.jitted.wrap(pair.jitted.names["run"])()
    assert doubled.tolist() == [2 * item for item in listed] != [2.0] * 4


def test_an_array_from_outside_is_not_written_twice():
    pair = Pair(program("np.add(_table, 1, _table)", "return x * _table[0]")).run()
    assert pair.jitted.names["_table"][0] == 3


def test_an_array_from_outside_that_changes():
    pair = Pair(program("h = x * 2", "return h * float(_table.sum())")).run().expect(hits=2)
    for _ in range(3):
        pair.change("_table[0] += 1").run(1)
    pair.expect(hits=4, graphs=3, breaks=1)


def test_a_slice_of_a_data_set_is_taken_at_each_replay():
    pair = Pair(program("return torch.from_numpy(_table[at : at + 2].reshape(2, 1)).add_(1) * 2"))
    for at in range(4):
        pair.change(f"at = {at}").run(1).change("got = _table.tolist()")
    pair.expect(hits=3)


def test_a_large_array_is_viewed_but_not_compared():
    lines = "h = torch.from_numpy(_large.reshape(2, -1).T).sum()", "return h * float(_large.max())"
    Pair(program(*lines) + "_large = np.ones(10_000)").run().expect(hits=2, graphs=2, breaks=1)


def test_a_warning_is_given_on_every_run():
    pair = Pair(program("h = x * 2", "return h * (np.ones(1) / 0).size"))
    with pytest.warns(RuntimeWarning, match="divide by zero") as caught:
        pair.run()
    assert [warning.filename[:8] for warning in caught] == ["<program"] * 6
    pair.expect(hits=2, graphs=2, breaks=1)


def test_an_error_is_numpys_own():
    Pair(program("h = x * 2", "return h, np.ones(2) + np.ones(3)")).run(raises=ValueError).expect(2)


@pytest.mark.parametrize("number", ["np.log(0.0)", "np.float32(3e38) * 2", "np.exp(-800.0)"])
def test_arithmetic_on_constants_follows_the_error_settings_of_each_run(number):
    with np.errstate(all="ignore"):
        pair = Pair(f"import numpy as np\ndef run(): return x + 1, float({number})").run(3)
    with np.errstate(all="raise"):
        pair.run(1, raises=FloatingPointError).expect(hits=3)


def test_the_text_of_a_scalar_follows_the_print_options_of_each_run():
    pair = Pair("""
        import numpy as np
        def run():
            print([np.float64(0.5)], repr(np.float32(1)))
            return x + 1
    """).run(3)
    with np.printoptions(legacy="1.21"):
        pair.run(1).expect(hits=3)


def test_scalars_with_one_repr_keep_their_own_text():
    texts = 'f"{np.float32(0.1):.12f}", f"{np.float64(0.1):.12f}"'
    with np.printoptions(legacy="1.21"):
        check(f"import numpy as np\ndef run(): return x + 1, {texts}")
