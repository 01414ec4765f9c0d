"""Marks for tests of what only some versions of torch have."""

import pytest
import torch

HAS_SCRIPT = hasattr(torch.jit, "trace")
needs_script = pytest.mark.skipif(not HAS_SCRIPT, reason="torch has dropped jit.trace and script")
SCRIPT = pytest.param("script", marks=needs_script)
OUR_BACKENDS = ["inductor", "eager", "script"] if HAS_SCRIPT else ["inductor", "eager"]
