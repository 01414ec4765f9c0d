"""Messages mean the same in a process that has other modules."""

import pickle
import sys
import types

import torch

from magpy_nb.builds.messages import encode


def test_memory_format_does_not_depend_on_the_users_modules(monkeypatch):
    script = types.ModuleType("users_script")
    script.torch = torch
    with monkeypatch.context() as patch:
        patch.setattr(sys, "modules", {"users_script": script} | sys.modules)
        data = encode([torch.channels_last, torch.preserve_format, torch.strided, torch.half])
    assert b"users_script" not in data
    assert pickle.loads(data) == [
        torch.channels_last,
        torch.preserve_format,
        torch.strided,
        torch.half,
    ]
