"""Reading a bench file, as people write and save it."""

from pathlib import Path

import pytest

from magpy_nb.tools.bench.plan import BadCase, Input, Side
from magpy_nb.tools.bench.reader import read_plan
from magpy_nb.tools.command import BadInput

SIDES = "sides: [eager, magpy]\n"
FILE = """\
# größer
sides:
  off: eager
  tuned: {use: torch.compile, mode: max-autotune, options: {fallback_random: true}}
  magpy: {dynamic: yes, env: {OMP_NUM_THREADS: 01}}
rtol: 1e-3
cases:
  - target: nets.py:Net
    init: {eps: 1e-5, width: 010, name: "7", bias: no, sizes: [1, .5], act: ~, at: 1:30}
    shapes: [64x128]
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "bench.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_plan(path)

    return read


def test_values_have_the_types_that_they_look_like(read):
    plan = read(FILE)
    tuned = {"mode": "max-autotune", "options": {"fallback_random": True}}
    assert plan.sides == [
        Side("off", "eager"),
        Side("tuned", "torch.compile", tuned),
        Side("magpy", "magpy", {"dynamic": True}, {"OMP_NUM_THREADS": "01"}),
    ]
    (case,) = plan.cases
    assert (case.name, case.rtol, case.inputs) == ("Net", 0.001, (Input((64, 128)),))
    init = dict(eps=1e-5, width=10, name="7", bias=False, sizes=[1, 0.5], act=None, at="1:30")
    assert repr(case.init) == repr(init)


@pytest.mark.parametrize(
    "content",
    [
        FILE.encode("utf-8-sig"),
        FILE.replace("\n", "\r\n").encode("utf-16"),
        ("\ufeff" + FILE).encode("utf-16-be"),
        FILE.replace("\n", "\r\n"),
        FILE.replace("\n", "\r"),
        FILE.replace(" ", "\xa0"),
        FILE.replace("\n", "  \n\n").rstrip(),
        f"%YAML 1.2\n---\n{FILE}...\n",
        f"---\n{FILE}---\n",
    ],
)
def test_however_it_was_saved(content, read):
    assert read(content) == read(FILE)


def test_quoted_text_keeps_its_no_break_spaces(read):
    (case,) = read(f"{SIDES}cases:\n\xa0\xa0target:\xa0f\n  kwargs: {{unit: '1\xa0m'}}").cases
    assert (case.target, case.kwargs) == ("f", {"unit": "1\xa0m"})


def test_an_anchors_name_may_be_used_again(read):
    cases = read(f"{SIDES}cases: [&a f, *a, &a g, *a]").cases
    assert [case.target for case in cases] == ["f", "f", "g", "g"]


@pytest.mark.parametrize(
    ("written", "shapes"),
    [
        *((form, ["64x128"]) for form in ("64x128", "[64, 128]", "[64x128]", "[[64, 128]]")),
        *((form, ["64x128"]) for form in ("64 X 128", "64\u00d7128", "64*128", "(64, 128)")),
        ("'[64, 128]'", ["64x128"]),
        ("0x128", ["0x128"]),
        ("[0x10, 010, 1_024]", ["0x10", "10", "1024"]),
        ("[[8], [16]]", ["8", "16"]),
        ("[[8x4, [4, 2]], [8x4, 4]]", ["8x4,4x2", "8x4,4"]),
        ("{x: 8x4, scale: []}", ["x=8x4,scale=scalar"]),
        ("[{}]", ["none"]),
    ],
)
def test_shapes(written, shapes, read):
    plan = read(f"{SIDES}cases:\n- target: f\n  shapes: {written}")
    assert [case.shapes for case in plan.cases] == shapes


def test_a_case_overrides_the_file_and_may_merge_another(read):
    cases = read(
        f"{SIDES}shapes: [2x2, 3x3]\ndtypes: [FP16, torch.float64]\nseed: 5\ncases:\n"
        "- &first {target: f, seed: 6, shapes: {shape: 4, dtype: long, high: 9}}\n"
        "- {<<: *first, target: g, dtypes: bf16}\n"
        "- h\n"
    ).cases
    assert [(case.name, case.shapes, case.dtype, case.seed) for case in cases] == [
        ("f", "4", "float16", 6),
        ("f", "4", "float64", 6),
        ("g", "4", "bfloat16", 6),
        *(("h", s, dtype, 5) for s in ("2x2", "3x3") for dtype in ("float16", "float64")),
    ]
    assert cases[0].inputs == (Input((4,), None, "int64", (0, 9)),)


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)
)
CHAIN = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000))
REFUSED = {
    "it is empty": "# nothing\n",
    "line 1: expected a mapping (key: value), found a list": "- eager",
    "line 3: unknown key 'round'; did you mean 'rounds'?": f"{SIDES}cases: f\nround: 3",
    "line 3: the key 'cases' is there twice, first on line 2": f"{SIDES}cases: f\ncases: g",
    "line 2: the file lists no cases": f"{SIDES}cases: []",
    "line 3: expected a whole number from 3 to 10000, found '2.5'": f"{SIDES}cases: f\nrounds: 2.5",
    "line 3: expected a number from 0 to 1e+09, found '0,001'": f"{SIDES}cases: f\nrtol: 0,001",
    "line 3: expected true or false, found 'maybe'": f"{SIDES}cases: f\nbackward: maybe",
    "line 1: a comparison takes 2 to 16 sides, not 1": "sides: [eager]\ncases: f",
    "line 1: two sides are called 'eager'": "sides: [eager, eager]\ncases: f",
    "line 1: unknown side 'magpie'; did you mean 'magpy'?": "sides: [eager, magpie]\ncases: f",
    "line 3: give side 'b' a `use`": "sides:\n  eager:\n  b: {dynamic: true}\ncases: f",
    "line 3: unknown key 'mode'": "sides:\n  eager:\n  magpy: {mode: default}\ncases: f",
    "line 2: found character '\\t' that cannot start any token; indent with": "sides:\n\teager:",
    "line 2: expected ',' or ']', but got ':'": "sides: [eager, magpy\ncases: f",
    "line 2: invalid start byte; save the file as UTF-8": "a: b\n# größer".encode("latin-1"),
    "line 2: YAML can't hold the character U+001B": "sides: a\ncases: \x1b",
    "line 1: YAML can't hold the character U+0000; save the file as": SIDES.encode("utf-16-le"),
    "line 2: expected a mapping or list of mappings for merging": f"{SIDES}cases: {{<<: f}}",
    "an escape or a directive is out of range": r'cases: "\UFFFFFFFF"',
    r"line 1: '\ud800' has an escape that is no character": r'env: "\ud800"',
    "line 4: a second document starts here": f"{SIDES}cases: f\n---\nseed: 1",
    "line 1: tags such as": "sides: !!python/name:print ''",
    "line 1: no anchor 'a' ends above this": "sides: &a [*a]",
    "line 1: this is nested over 20 levels deep": "[" * 100_000,
    "line 20: this is nested over 20 levels deep": CHAIN,
    "line 5: this holds over 20000 values": BOMB,
    "it is larger than 128 KB": "#" * 200_000,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_file_gets_one_line(cause, read, tmp_path):
    with pytest.raises(BadInput) as caught:
        read(REFUSED[cause])
    assert str(caught.value).startswith(f"{tmp_path / 'bench.yaml'}: {cause}")


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(BadInput, match=r"absent\.yaml: it can't be read: no such file"):
        read_plan(tmp_path / "absent.yaml")
    with pytest.raises(BadInput, match="not a regular file"):
        read_plan(tmp_path)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("{target: g, shape: 4}", "unknown key 'shape'; did you mean 'shapes'?"),
        ("{shapes: 4}", "this case has no target"),
        ("{target: g, shapes: 64x}", "expected a shape, such as 64x128 or [64, 128], found '64x'"),
        ("{target: g, shapes: '1,024'}", "expected a shape"),
        ("{target: g, shapes: [64, 1.5]}", "expected a whole number from 0"),
        ("{target: g, shapes: [64, -1]}", "expected a whole number from 0"),
        ("{target: g, shapes: [(64, 128)]}", "expected a shape"),
        ("{target: g, shapes: 9999999x9999999}", "this shape has over 2**40 elements"),
        ("{target: g, shapes: {shape: 4, low: 3}}", "give a high that is above low"),
        ("{target: g, dtypes: flaot32}", "unknown dtype 'flaot32'; did you mean 'float32'?"),
        ("{target: g, device: gpu}", "expected cpu, cuda or cuda:N, found 'gpu'"),
    ],
)
def test_a_bad_case_spoils_no_other(case, cause, read):
    first, *bad, last = read(f"{SIDES}cases:\n- f\n- {case}\n- h").cases
    assert (first.target, last.target) == ("f", "h")
    assert bad and all(isinstance(one, BadCase) for one in bad)
    assert bad[0].problem.cause.startswith(f"line 4: {cause}")


def test_a_bad_shape_spoils_no_other(read):
    bad, good = read(f"{SIDES}cases:\n- target: f\n  shapes:\n  - 4y4\n  - 8x8").cases
    assert bad.problem.cause.startswith("line 5:") and good.shapes == "8x8"


def test_the_example():
    plan = read_plan(Path(__file__).parents[2] / "benchmarks/compare/example.yaml")
    assert [case.shapes for case in plan.cases][1:] == ["x=2048x256,weight=256", "built-in"]
