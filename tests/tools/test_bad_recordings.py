"""A bad file gets one line, runs nothing, and spoils no other."""

import json
import os
import pickle
import sys

import pytest
from tools import saving

from magpy_nb.tools import recordings
from magpy_nb.tools.command import BadInput
from magpy_nb.tools.recordings import files, operators
from magpy_nb.tools.recordings.fields import FormatError


@pytest.fixture
def path(tmp_path):
    pair = saving.Pair(saving.INFERENCE).run()
    saving.save(tmp_path, "--inputs")
    pair.run(1)
    return saving.only_recording(tmp_path).path


def refusal(path):
    with pytest.raises(BadInput) as caught:
        recordings.read(path).load_inputs()
    line = str(caught.value)
    assert line.startswith(str(path.parent)) and line.isprintable()
    assert len(caught.value.cause) <= 300
    return line


@pytest.mark.parametrize(
    "name",
    """torch.load torch.save torch.hub.load torch.compile torch.from_file aten.from_file.default
    aten.from_file.out aten.save.default aten._print.default torch._print torch._from_blob
    aten.manual_seed.default aten.add.int aten.add.__call__ aten.add.op aten.__class__.default
    torch.__class__ torch.frombuffer method.apply_ method.numpy method.untyped_storage
    method.__reduce_ex__ method.add.__self__ attribute.__class__ attribute.grad_fn size.evaluate
    size._function size.torch.load autograd.torch.load mode._jit_script_compile operator.call
    operator.attrgetter operator.methodcaller os.system builtins.eval eval torch.""".split()
    + ["", "torch.add\n", "torch.\uff41dd"],
)
def test_only_tensor_operators_have_a_name(name):
    with pytest.raises(FormatError, match="is not one of torch's tensor operators"):
        operators.named(name)


def in_node(**changes):
    return lambda content: content["graph"]["nodes"][0].update(changes)


def in_graph(**changes):
    return lambda content: content["graph"].update(changes)


def in_input(**changes):
    return lambda content: content["graph"]["inputs"][0].update(changes)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda c: c.update(version=2, graph="new"), "version 2, and this release reads up to 1"),
        (lambda c: c.update(version="1"), "version: expected a whole number"),
        (lambda c: c.update(format="other"), "not a recording"),
        (lambda c: c.pop("graph"), '"graph" is missing'),
        (lambda c: c.update(key="../key"), "key: expected a SHA-256"),
        (lambda c: c["origin"].update(file="a\nimport this"), "one line of text"),
        (lambda c: c["notes"]["places"][0].update(function="\x1b[2J"), "one line of text"),
        (lambda c: c["settings"].update(target="gpu"), "target: expected"),
        (lambda c: c["inputs"].update(file="../other.inputs"), "the name of an .inputs file"),
        (lambda c: c["inputs"]["tensors"][0].update(offset=4), "doesn't fit into its block"),
        (lambda c: c["inputs"]["tensors"][0].update(shape=[2]), "not what the graph takes"),
        (lambda c: c["inputs"]["blocks"].append(1 << 60), "bytes in place of"),
        (in_node(op="this.s"), "node 0: 'this.s' is not one of torch's tensor operators"),
        (in_node(op="nn.add"), "this version of torch has no operator 'nn.add'"),
        (in_node(kwargs={"a=print(1),b": 1}), "the name of an argument"),
        (in_node(kwargs={"lambda": 1}), "the name of an argument"),
        (in_node(kwargs={"__debug__": 1}), "the name of an argument"),
        (in_node(args=['"); puts("']), "letters, digits"),
        (in_node(args=[{"ref": "0;print(1)"}]), "a whole number"),
        (in_node(args=[{"ref": 3}]), "a number from 0 to 2"),
        (in_node(args=[{"dtype": "_dynamo"}]), "a dtype"),
        (in_node(args=[{"device": "cpu')"}]), "a device"),
        (in_node(args=[{"float": "1+1"}]), '"inf"'),
        (in_node(args=[{"class": "this"}]), "an argument"),
        (in_node(grad="print(1)"), "true or false"),
        (in_input(shape=["n"]), "shape: expected a whole number"),
        (in_input(stride=[]), "a list of 1"),
        (in_input(free={"sizes": ["0)+print("], "strides": [], "links": []}), "a whole number"),
        (in_input(free={"sizes": [], "strides": [], "links": [[0, 0]] * 9000}), "dimension twice"),
        (in_input(device="cuda:200"), "a device"),
        (in_graph(nodes=[]), "no nodes"),
        (in_graph(mutated=[9]), "mutated: expected a number from 0 to 2"),
        (in_graph(histories=[{"grad_fn": "a\nb", "version": 0}]), "an autograd node"),
        (in_graph(torch_settings=[["threads", 10**6]]), "threads: expected"),
        (in_graph(torch_settings=[["hub", True]]), "a setting of torch"),
    ],
)
def test_an_edited_file_is_refused_with_its_cause(path, change, cause, capsys):
    saving.edit(path, change)
    modules = set(sys.modules)
    assert cause in refusal(path)
    assert set(sys.modules) == modules and not capsys.readouterr().out


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[: len(data) // 2], "not valid JSON"),
        (lambda data: b"", "not valid JSON"),
        (lambda data: pickle.dumps(json.loads(data)), "not valid JSON"),
        (lambda data: b"[1, 2]", "not a recording"),
        (lambda data: b"9" * 100_000, "not valid JSON"),
        (lambda data: data.replace(b"nn.gelu", b"nn.silu"), "checksum is wrong"),
        (lambda data: b"[" * 1_000_000, "nested more than 64 levels"),
        (lambda data: b'["\\\\", "\\"]]",' + b'{"]":' * 100_000, "nested more than 64 levels"),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(path, damage, cause):
    path.write_bytes(damage(path.read_bytes()))
    assert cause in refusal(path)


def test_brackets_in_text_are_no_nesting(path):
    saving.edit(path, lambda content: content["origin"].update(source='\\"' + "[" * 100))
    assert recordings.read(path).source.endswith("[[[")


def test_an_oversized_file_is_not_read(path):
    os.truncate(path, files.MAX_BYTES * 100)
    assert "larger than a recording may be" in refusal(path)


def test_a_pipe_is_not_opened(tmp_path):
    os.mkfifo(path := tmp_path / "pipe.magpy.json")
    assert "not a regular file" in refusal(path)


def test_damaged_or_missing_inputs_are_named(path):
    inputs = recordings.read(path).saved_inputs.path
    inputs.write_bytes(inputs.read_bytes()[::-1])
    assert refusal(path) == f"{inputs}: it is damaged: its checksum is wrong"
    inputs.unlink()
    assert refusal(path) == f"{inputs}: it can't be read: no such file or directory"


def places_in(content):
    for place in content if type(content) is dict else range(len(content)):
        yield content, place
        if type(content[place]) in (dict, list):
            yield from places_in(content[place])


def test_no_value_in_any_place_gives_a_traceback(path):
    content, refused = json.loads(path.read_text()), 0
    for owner, place in list(places_in(content)):
        original = owner[place]
        for owner[place] in (None, -1, 2**64, 0.5, "x", [], [[]], {}, True):
            checksum = files.checksum(content["graph"])
            path.write_text(json.dumps(content | {"checksum": checksum}))
            try:
                recording = recordings.read(path)
                assert recording.graph.key and recording.place
                recording.load_inputs()
            except BadInput:
                refused += 1
        owner[place] = original
    assert refused > 1000


def test_the_other_files_are_still_read(path):
    (path.parent / "0.magpy.json").write_text("{")
    for other in ("notes.json", "._0.magpy.json"):
        (path.parent / other).write_text("{")
    bad, good = recordings.read_folder(path.parent)
    assert bad.path.endswith("0.magpy.json") and good.path == path


def test_a_missing_or_empty_folder(tmp_path):
    with pytest.raises(BadInput, match="nowhere: there is no such folder"):
        recordings.read_folder(tmp_path / "nowhere")
    with pytest.raises(BadInput, match="it holds no recordings"):
        recordings.read_folder(tmp_path)
