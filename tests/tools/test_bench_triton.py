"""What `bench` does with Triton's compiler, which needs no GPU. No kernel is launched."""

import types
from unittest import mock

import pytest
import torch
from tools.benching import files_in, run

from magpy_nb.tools.bench import dump
from magpy_nb.tools.bench.tuning import Tuning
from magpy_nb.torch_compat import tuning_hooks

pytest.importorskip("triton")

KERNEL = "triton_poi_fused_sin_0"


@pytest.fixture(scope="module")
def dumped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    text = "sides: {eager: , magpy: {backend: eager}}\ncases: code.py:f\nshapes: 64x128"
    words = "--dump", folder / "out", "--dump-target", "sm_90"
    outcome = run(folder, text, *words, source="f = lambda x: x.sin()")
    assert outcome.exit_status == 0, outcome
    return folder / "out/f/64x128/magpy"


def test_code_for_a_gpu_is_kept_apart_from_what_ran(dumped):
    names = "call.py", *(f"{KERNEL}.{suffix}" for suffix in ("ptx", "py", "ttgir"))
    listed = [f"not_run_sm_90/graph_0/{name}" for name in names]
    assert files_in(dumped) == ["graph_0/captured.py", *listed]
    assert ".target sm_90" in (dumped / listed[1]).read_text()
    assert "ttg.num-warps" in (dumped / listed[3]).read_text()


def test_a_recorded_configuration_is_built_and_its_assembly_is_found(dumped, tmp_path, monkeypatch):
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.runtime import triton_helpers, triton_heuristics
    from torch._inductor.runtime.runtime_utils import triton_hash_to_path_key

    def make_launcher(built):  # The real one loads the binary onto a GPU.
        key = triton_hash_to_path_key(built.kernel.hash)
        return types.SimpleNamespace(config=built.config, cache_hash=key)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton_helpers, "set_driver_to_gpu", lambda: None)
    monkeypatch.setattr(triton_heuristics.TritonCompileResult, "make_launcher", make_launcher)
    monkeypatch.setattr(triton_heuristics.CachingAutotuner, "run", mock.Mock())
    source = (dumped / f"not_run_sm_90/graph_0/{KERNEL}.py").read_text()
    with torch._inductor.config.patch(use_static_cuda_launcher=False):
        kernel = getattr(PyCodeCache.load(source), KERNEL)
        kernel.precompile(warm_cache_only=True)
        kernel.launchers = [built.make_launcher() for built in kernel.compile_results]

        def launch(tuning):
            with tuning_hooks.watching_launches(launched := [], tuning):
                kernel.run()
            return dump.of_launches(launched)[f"launched/00_{KERNEL}.ptx"]

        first = Tuning({})
        assert ".reqntid 128" in launch(first)
        ((key, configuration),) = first.new.items()
        again = Tuning({key: configuration | {"num_warps": 2}})
        assert ".reqntid 64" in launch(again)
        assert again.replayed == {key}
