"""A module's members are found without following `Module.__getattr__`, and as it finds them."""

import pytest
import torch
from harness import Pair, counts

from magpy_nb.capture.natives import members
from magpy_nb.capture.state.frames import Frame

NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.scale = nn.Linear(4, 4, bias=False), nn.Parameter(x + 1)
        self.register_buffer('shift', x * 3)
class Doubling(dict):
    def __getitem__(self, name): return dict.__getitem__(self, name) * 2
net = Net().requires_grad_(False)
def run():
    return net.inner(x) * net.scale + getattr(net, 'shift') + getattr(net, 'extra', 0)
"""


def test_it_is_followed_only_for_what_a_module_lacks(monkeypatch):
    entered, attach = [], Frame.attach

    def note(frame, *args):
        if frame.code.real is members.LOOK_UP:
            entered.append(frame.locals[1].real)
        attach(frame, *args)

    monkeypatch.setattr(Frame, "attach", note)
    Pair(NET).run().expect(hits=2)
    assert entered == ["extra"]


@pytest.mark.parametrize(
    "change",
    [
        "net.inner = nn.ReLU()",
        "net.inner.bias = nn.Parameter(x, requires_grad=False)",
        "net._parameters['shift'] = x * 7",
        "net._buffers['inner'] = torch.sin",
        "net.__dict__['scale'] = 5",
        "net.register_buffer('extra', x)",
        "net._buffers = Doubling(net._buffers)",
        "net.__dict__ = type('Own', (dict,), {})(net.__dict__); net.scale.data = x * 9",
        "Net.scale = property(lambda self: 4)",
        "Net.__getattr__ = lambda self, name: torch.cos if name == 'inner' else 2",
        "tables = {'_parameters': {'scale': 3, 'shift': 4, 'inner': torch.cos}}\n"
        "class Other(Net): __dict__ = property(lambda self: tables)\n"
        "net.__class__ = Other",
    ],
)
def test_a_change_is_seen(change):
    pair = Pair(NET).run(8).change(change).run()
    assert counts()["hits"] >= 9 and not counts()["breaks"] and pair.error is None


def test_a_member_that_has_gone_raises():
    Pair(NET).run().change("del net.scale").run(raises=AttributeError)
    assert counts()["hits"] == 4  # What comes before the error is a record too.


def test_a_patch_of_torchs_function_is_seen(monkeypatch):
    pair, original = Pair(NET).run(), torch.nn.Module.__getattr__

    def patched(self, name):
        return 5 if name == "scale" else original(self, name)

    monkeypatch.setattr(torch.nn.Module, "__getattr__", patched)
    pair.run().expect(hits=4, graphs=2)
    assert members._known_code() is None


def test_members_that_are_set_during_the_run():
    Pair(f"""{NET}
def run():
    net.shift = net.shift + 1
    return net.shift * nn.Sequential(net.inner)._modules['0'].weight
    """).run().expect(hits=2)
