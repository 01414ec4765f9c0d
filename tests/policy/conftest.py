import pytest


@pytest.fixture
def ample_stake():
    """These tests are of the real one."""
