import pytest
import torch

from magpy_nb.compiler.builds import Compiler


@pytest.fixture(scope="session")
def compiler():
    """Shared, so that Inductor's worker starts once."""
    shared = Compiler()
    yield shared
    shared.close()


@pytest.fixture
def own_compiler():
    own = Compiler()
    yield own
    own.close()


@pytest.fixture(autouse=True)
def seeded(unchecked):
    """These tests compare compiled code with eager themselves."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield
