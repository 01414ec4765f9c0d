"""The worker's whole job: a graph in, an artifact out."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import fx

from magpy_nb.backends import cache_keys, settings
from magpy_nb.backends.autograd.split import split
from magpy_nb.backends.declined import DeclinedError, blaming_the_backend
from magpy_nb.backends.fx_module import to_module
from magpy_nb.backends.inductor import footprint, kernels, loop_tuning
from magpy_nb.backends.inductor.artifact import Artifact
from magpy_nb.backends.inductor.commit import add_commit, tasks_after_commit
from magpy_nb.backends.inductor.eager_call import EagerCall
from magpy_nb.backends.inductor.formulas import FORMULAS
from magpy_nb.backends.inductor.passes.broadcasts import (
    store_broadcast_masks,
    store_broadcast_operands,
)
from magpy_nb.backends.inductor.passes.checks import assert_one_hot_classes, fold_checks_into_flags
from magpy_nb.backends.inductor.passes.convolutions import convolve_by_matmul
from magpy_nb.backends.inductor.passes.eager_ops import leave_ops_to_eager
from magpy_nb.backends.inductor.passes.extremes import (
    follow_gelu_at_infinity,
    leave_overflowing_norms_to_eager,
    scale_batch_norms_as_eager,
)
from magpy_nb.backends.inductor.passes.fused_ops import spell_out_fused_ops
from magpy_nb.backends.inductor.passes.generators import number_generators
from magpy_nb.backends.inductor.passes.lifetimes import store_results_of_large_operands
from magpy_nb.backends.inductor.passes.literals import lift_literals
from magpy_nb.backends.inductor.passes.norms import unroll_norms
from magpy_nb.backends.inductor.passes.pooling import spread_pooled_gradients
from magpy_nb.backends.inductor.passes.refusals import (
    reject_lazy_conjugates,
    reject_overlapping_lists,
    reject_recurrent_workspaces,
    reject_writes_through_foreign_views,
)
from magpy_nb.backends.inductor.passes.releases import (
    cancel_releases_before_checks,
    check_numbers_before_releases,
    release_cleared_gradients,
    released_bytes,
)
from magpy_nb.backends.inductor.passes.sampling import spell_out_single_draws
from magpy_nb.backends.inductor.passes.size_literals import build_literals_from_sizes
from magpy_nb.backends.inductor.passes.size_operands import (
    compute_sizes_in_graph,
    limit_sizes_to_their_types,
)
from magpy_nb.backends.inductor.passes.snapshots import snapshot_overwritten_values
from magpy_nb.backends.inductor.passes.stops import stop_before_device_assertions
from magpy_nb.backends.inductor.passes.sums import add_within_products
from magpy_nb.backends.inductor.steps import UNWATCHED, Steps
from magpy_nb.backends.inductor.tracing import trace
from magpy_nb.backends.inductor.wrapper import Wrapper, trim
from magpy_nb.backends.inductor.write_trial import try_out_writes
from magpy_nb.backends.symbols import Symbols, declining_unknown_sizes
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.memory import megabytes
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.requirements import is_torch_untested
from magpy_nb.torch_compat import inductor, inductor_cpp
from magpy_nb.torch_compat.gpu import build_kernel

# Inductor reads its settings once.
TOOLCHAIN = cache_keys.toolchain()

OPTIONS: dict[str, Any] = {
    # The same results as eager.
    "fallback_random": True,
    "emulate_precision_casts": True,
    "freezing": False,
    "use_fast_math": False,
    "cpp.enable_unsafe_math_opt_flag": False,
    "cpp.enable_floating_point_contract_flag": "off",
    # These rewrites take floats and narrow integers for real numbers, or overlook an argument.
    "pattern_matcher": False,
    "joint_graph_constant_folding": False,
    "constant_and_index_propagation": False,
    # The passes have checked every index, and a failing assertion would abort the process.
    "assert_indirect_indexing": False,
    # A plain Python `call`, whatever the environment asks of torch.compile.
    "cpp_wrapper": False,
    "graph_partition": False,
    "triton.cudagraphs": False,
    "benchmark_harness": False,
    "max_autotune": False,
    "max_autotune_gemm": False,
    # Inductor's own caches hold built code, and we stop before that.
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    # No pool of processes, and no trial builds to find out what the CPU's flags already say.
    "compile_threads": 1,
    "cpp.vec_isa_ok": True,
}
# None of these may run a kernel. In the worker that would take the GPU's memory from the user, and
# in the kernel the user would wait for it.
GPU_OPTIONS: dict[str, Any] = {
    "shape_padding": False,
    "triton.autotune_pointwise": False,
    "dynamic_scale_rblock": False,
    "deterministic": True,
}


@dataclass(frozen=True, slots=True)
class Lowered:
    """Source code for any device. Nothing has been built yet."""

    code: inductor.GeneratedCode
    wrapper: Wrapper
    literals: tuple[torch.Tensor, ...]
    eager_calls: tuple[EagerCall, ...]
    version_bumps: tuple[int, ...]
    condition: str
    footprint: footprint.Footprint


def compile_graph(graph: Graph, folder: Path) -> Artifact:
    if graph.histories:
        return _compile_with_history(graph, folder)
    if graph.mutated and is_torch_untested() and (fault := _fault_in_writes(folder)):
        raise DeclinedError(f"with torch {torch.__version__}, {fault}")
    return _compile(graph, folder)


@functools.cache
def _fault_in_writes(folder: Path) -> str | None:
    return try_out_writes(lambda graph: _compile(graph, folder).load(graph))


def _compile(graph: Graph, folder: Path) -> Artifact:
    lowered = lower(graph)
    wrapper = lowered.wrapper
    with inductor.configured(OPTIONS):
        with blaming_the_backend():
            built = {name: build_kernel(name, one) for name, one in wrapper.triton_kernels.items()}
        artifact = Artifact(
            source=wrapper.source,
            library=kernels.build_library(wrapper.kernels, folder) if wrapper.kernels else None,
            triton_kernels=wrapper.triton_kernels,
            constants=lowered.code.constants,
            literals=lowered.literals,
            eager_calls=lowered.eager_calls,
            written_early=tuple(sorted(set(graph.mutated) - lowered.code.written_last)),
            version_bumps=lowered.version_bumps,
            made_with=TOOLCHAIN,
            torch_version=str(torch.__version__),
            condition=lowered.condition,
            cpp_kernels=tuple(wrapper.kernels),
            built_kernels=built,
        )
        with blaming_the_backend():
            artifact.load(graph)
    return artifact


def _compile_with_history(graph: Graph, folder: Path) -> Artifact:
    recorded = traceable_module(graph)
    with settings.applied(graph.settings):
        # Only the ops as they were written tell a write through `.data` from any other.
        version_bumps = trace(graph, recorded, Symbols(graph)).version_bumps
    plan = split(graph, recorded)
    artifact = compile_graph(plan.forward, folder)
    condition = f"({plan.condition}) and ({artifact.condition})"
    return replace(artifact, version_bumps=version_bumps, plan=plan, condition=condition)


def traceable_module(graph: Graph, steps: Steps = UNWATCHED) -> fx.GraphModule:
    recorded = to_module(graph)
    steps.note("as captured", recorded.graph)
    for block in recorded.children():
        assert isinstance(block, fx.GraphModule)
        _prepare_ops(block.graph, UNWATCHED)
        block.recompile()
    _prepare_ops(recorded.graph, steps)
    steps.run(number_generators, recorded.graph)
    steps.run(release_cleared_gradients, recorded.graph)
    recorded.recompile()
    return recorded


def _prepare_ops(graph: fx.Graph, steps: Steps) -> None:
    steps.run(assert_one_hot_classes, graph)
    steps.run(spell_out_fused_ops, graph)
    steps.run(build_literals_from_sizes, graph)


@declining_unknown_sizes()
def lower(graph: Graph, steps: Steps = UNWATCHED) -> Lowered:
    lowered, allowances = _lower(graph, steps, limit=None), 1
    allowance = lowered.footprint.allowance()
    if lowered.footprint.excess() > allowance:
        steps.start_again()
        # Eager's peak is taken at its lowest, so the last resort may have twice the allowance.
        lowered, allowances = _lower(graph, steps, limit=allowance // 2), 2
        if (excess := lowered.footprint.excess()) > allowances * allowance:
            raise DeclinedError(f"its code would need {megabytes(excess)} more memory than eager")
    scale = lowered.footprint.largest_scale(allowances) if graph.is_dynamic else None
    if scale is None:
        return lowered
    bound = lowered.footprint.symbols.bound(scale)
    return replace(lowered, condition=f"({lowered.condition}) and {bound}")


def _lower(graph: Graph, steps: Steps, limit: int | None) -> Lowered:
    """With a `limit`, fusing holds back the freeing of no more than so many bytes."""
    recorded, symbols = traceable_module(graph, steps), Symbols(graph)
    with settings.applied(graph.settings):
        traced = trace(graph, recorded, symbols)

    aten = traced.module.graph
    steps.note("trace to ATen", aten)
    reject_lazy_conjugates(aten)
    reject_overlapping_lists(aten)
    reject_recurrent_workspaces(aten)
    reject_writes_through_foreign_views(aten)
    in_eager, freed_in_eager = footprint.of_ops(aten), released_bytes(aten)
    literals = lift_literals(traced.module)
    steps.note("lift literals", aten)
    inputs = (*graph.inputs, *map(TensorSpec.of, literals))
    if settings.has_exact_cpu_matmul(graph.settings):
        steps.run(convolve_by_matmul, aten)
    steps.run(limit_sizes_to_their_types, aten)
    steps.run(unroll_norms, aten)
    steps.run(spell_out_single_draws, aten)
    steps.run(spread_pooled_gradients, aten)
    steps.run(scale_batch_norms_as_eager, aten)
    steps.run(follow_gelu_at_infinity, aten)
    steps.run(leave_overflowing_norms_to_eager, aten)
    steps.run(check_numbers_before_releases, aten)
    flags = steps.run(fold_checks_into_flags, aten)
    untested = 0 if steps.run(cancel_releases_before_checks, aten) else flags
    unreleased = freed_in_eager - released_bytes(aten)
    steps.run(stop_before_device_assertions, aten)
    eager_calls = steps.run(leave_ops_to_eager, aten, graph.gpu)
    if graph.is_dynamic:
        steps.run(compute_sizes_in_graph, aten)
    traced.module.recompile()
    commits = bool(flags or graph.mutated)

    def finish(functional: fx.Graph) -> None:
        steps.note("Inductor's decompositions and rewrites", functional)
        steps.run(add_within_products, functional)
        steps.run(snapshot_overwritten_values, functional)
        steps.run(store_broadcast_operands, functional)
        steps.run(store_broadcast_masks, functional)
        if limit is not None:
            steps.run(store_results_of_large_operands, functional, limit, symbols)
        if commits:
            steps.run(
                add_commit, functional, slice(len(graph.outputs), len(graph.outputs) + untested)
            )

    options = OPTIONS | (GPU_OPTIONS if graph.gpu else {})
    if limit is not None:  # It would move all else past the calls of eager's kernels.
        options["reorder_for_locality"] = False
    with (
        settings.applied(settings.without_autocast(graph.settings)),
        inductor.configured(options | {"post_grad_custom_post_pass": finish}),
        symbols.with_any_convolution(),
        loop_tuning.for_any_length(symbols),
        inductor_cpp.calling_functions_of(kernels.MATH_NAMESPACE, kernels.MATH_FUNCTIONS),
        inductor_cpp.with_every_rounding(),
        inductor_cpp.with_ordered_scatters(),
        inductor_cpp.with_stores_in_bounds(),
        torch.no_grad(),
        blaming_the_backend(),
    ):
        code = inductor.generate_code(
            traced.module,
            symbols.fakes(inputs),
            FORMULAS,
            tasks_after_commit,
            torch.ops.magpy_nb.commit.default,
            None if limit is None else footprint.in_phases(limit, symbols),
        )
    # With no extra inputs or outputs, AOTAutograd has left no work to its run-time wrappers.
    outputs = len(graph.outputs) + flags + bool(eager_calls) + commits
    if (code.inputs, code.outputs) != (len(inputs), outputs):
        raise DeclinedError("Inductor's code can't do all of its writes")
    wrapper = trim(code, settings.has_exact_cpu_matmul(graph.settings), eager_calls)
    fakes = symbols.fakes(graph.inputs)
    backups = [fakes[at] for at in graph.mutated if at not in code.written_last]
    held = [(1, size) for size in (unreleased, *map(footprint.bytes_of, backups))]
    compiled = held + footprint.of_code(wrapper.source, code.buffer_bytes)
    memory = footprint.Footprint(in_eager, compiled, symbols)
    bumps = traced.version_bumps
    return Lowered(code, wrapper, literals, eager_calls, bumps, symbols.condition(), memory)
