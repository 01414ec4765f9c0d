"""Runs `bench` on a file's text. A process costs seconds, so most tests do without."""

import pickle
import textwrap
from unittest import mock

import torch

from magpy_nb.builds.messages import encode
from magpy_nb.tools import bench, cli
from magpy_nb.tools.supervisor import Supervisor, answer_of

QUICK = "rounds: 3\nround_seconds: 0\n"


class InProcess:
    """All of these share one session and one TorchDynamo, so use one side of each kind.

    Let no `torch.compile` fail here: its frame hook would stay in, and keep ours out for good.
    """

    def __init__(self, create, environment):
        self.runner = create()

    def start(self):
        pass

    def close(self):
        self.runner.close()

    def call(self, method, *arguments, seconds):
        copies = pickle.loads(encode(arguments))
        answer = pickle.loads(encode(answer_of(lambda: getattr(self.runner, method)(*copies))))
        if isinstance(answer, Exception):
            raise answer
        return answer


def run(folder, text, *words, source="", variables=None, in_process=True):
    (folder / "code.py").write_text(
        "import os, time, torch\nfrom torch import nn\n" + textwrap.dedent(source)
    )
    (folder / "bench.yaml").write_text(textwrap.dedent(text).strip() + "\n" + QUICK)
    kind = InProcess if in_process else Supervisor
    with mock.patch.object(bench, "Supervisor", kind), torch.enable_grad():
        words = [str(word) for word in (folder / "bench.yaml", *words)]
        return cli.run("bench", words, variables or {}).outcome


def column(outcome, name):
    return [row[name] for row in outcome.rows]


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
