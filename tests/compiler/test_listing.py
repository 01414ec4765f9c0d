"""The process that lists a graph's code."""

import os
import signal
import subprocess
import sys

import pytest
from compiler.processes import children, status
from compiler.stand_ins import eventually

from magpy_nb.builds.export import Lister, Request
from magpy_nb.ir.graph import Graph

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Its fork keeps the lister's pipe open, as a `DataLoader`'s worker would.
KERNEL = """
import os, sys
from magpy_nb.builds.export import Lister

lister = Lister("cpu")
if os.fork():
    print(flush=True)
sys.stdin.read()
os._exit(0)
"""


def listers(parent):
    return children(parent, "magpy_nb.builds.listing")


def test_it_ends_with_a_kernel_that_is_killed():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", KERNEL], **pipes) as kernel:
        kernel.stdout.readline()
        (lister,) = listers(kernel.pid)
        kernel.kill()
        eventually(lambda: status(lister) is None)


def test_its_death_is_an_error_that_says_how():
    before, lister = listers(os.getpid()), Lister("cpu")
    (pid,) = listers(os.getpid()) - before
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(RuntimeError, match="generating code stopped: Killed"):
        lister.ask(Request(Graph((), (), (), ())))
    assert not lister.is_running
    lister.close()
