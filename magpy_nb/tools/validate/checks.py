"""The verdict on one graph. This runs in the subprocess."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from magpy_nb.backends.declined import summary
from magpy_nb.backends.fx_module import free_numbers_reader, uncompiled
from magpy_nb.builds.compiler import Build
from magpy_nb.ir.graph import Graph, Node
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.tools.command import BadInput
from magpy_nb.tools.recordings import Recording
from magpy_nb.tools.validate import variants
from magpy_nb.tools.validate.divergence import first_divergence
from magpy_nb.tools.validate.inputs import InputSearch, NoInputsError, made_by
from magpy_nb.tools.validate.messages import (
    EXCEPTION,
    PASS,
    SKIPPED,
    WRONG,
    Finding,
    Request,
    Stage,
)
from magpy_nb.tools.validate.recipes import laid_out
from magpy_nb.tools.validate.referee import MetricError, NotCompiledError, Referee, as_captured
from magpy_nb.tools.validate.scripts import write_script
from magpy_nb.verify.comparison import Comparison
from magpy_nb.verify.differences import Difference

TIMED_RUNS = 3
# Of the time limit. A search that finds nothing is no hang.
SEARCH_SHARE = 0.4
_HOW_TO_GIVE_INPUTS = "save it with --inputs, or give a --generator"


class GeneratorError(Exception):
    pass


class Checker:
    """Raises `BadInput` if an option names something that isn't there."""

    def __init__(self, request: Request) -> None:
        if request.device is not None and not _is_present(request.device):
            raise BadInput("--device", f"this machine has no {request.device}")
        self.request = request
        self.referee = Referee(request)
        self.generator = request.generator.load_function() if request.generator else None

    def check(self, recording: Recording, announce: Callable[[Stage], None]) -> Finding:
        try:
            return _Check(self, recording, announce).run()
        finally:
            self.referee.compiler.reset()


class _Check:
    def __init__(
        self, checker: Checker, recording: Recording, announce: Callable[[Stage], None]
    ) -> None:
        self._checker, self._recording, self._announce = checker, recording, announce
        self._request, self._referee = checker.request, checker.referee
        self._graph = recording.graph
        self._finding = Finding()
        self._activity = ""
        self._build: Build | None = None
        self._why_not = ""

    def run(self) -> Finding:
        finding, device = self._finding, self._request.device or self._graph.gpu
        if device is not None and not _is_present(device):
            return Finding(SKIPPED, f"this machine has no {device}; try --device cpu")
        try:
            self._begin("setting up")
            self._graph = variants.on_device(self._graph, device or variants.CPU)
            with as_captured(self._graph):
                self._compare_all()
        except NotCompiledError as error:
            finding.verdict, finding.detail = EXCEPTION if error.is_failure else SKIPPED, str(error)
        except (GeneratorError, MetricError) as error:
            finding.verdict, finding.detail = EXCEPTION, str(error)
        except Exception as error:
            return finding.cut_short(self._activity, summary(error))
        return finding

    def _begin(self, activity: str) -> None:
        self._activity = activity
        self._announce(Stage(activity, replace(self._finding)))

    def _compare_all(self) -> None:
        finding, sources = self._finding, []
        for source, seed, inputs in self._input_sets():
            self._begin("running the baseline")
            try:
                comparison, baseline = self._referee.baseline(self._graph, inputs, seed)
            except Exception as error:
                self._why_not = f"eager refuses the {source} inputs ({summary(error)})"
                continue
            build = self._build or self._compile(comparison)
            self._begin("running the compiled code")
            difference = self._referee.difference(comparison, build)
            if finding.compiled_seconds is None:
                self._time(comparison, build)
            if difference is None and _proves_nothing(comparison):
                self._why_not = f"a result is all NaN on the {source} inputs, which proves nothing"
                continue
            sources.append(source)
            finding.checks, finding.inputs = len(sources), ", ".join(dict.fromkeys(sources))
            finding.baseline = "eager" if finding.baseline == "eager" else baseline
            if comparison.needed_allowance:
                finding.detail = "some values agree only within what rounding can do to them"
            if difference is not None:
                return self._explain(comparison, difference, seed)
        if sources:
            notes = finding.detail, self._referee.why_backward_is_uncompiled()
            finding.verdict, finding.detail = PASS, "; ".join(filter(None, notes))
        else:
            finding.detail = f"{self._why_not}; {_HOW_TO_GIVE_INPUTS}"

    def _input_sets(self) -> Iterator[tuple[str, int, list[Tensor]]]:
        request, saved = self._request, self._saved_inputs()
        if saved is not None:
            yield "saved", request.seed, saved
        search = InputSearch(self._graph, time.monotonic() + request.timeout * SEARCH_SHARE)
        for repeat in range(saved is not None, request.repeats):
            seed = request.seed + repeat
            self._begin("looking for inputs")
            for specs in self._layouts(repeat):
                given = self._generated(specs, seed)
                try:
                    inputs = search.find(specs, seed, given)
                except NoInputsError as error:
                    self._why_not = str(error)
                else:
                    yield "generator's" if given else "seeded", seed, inputs
                    break
            else:
                return

    def _saved_inputs(self) -> list[Tensor] | None:
        try:
            saved = self._recording.load_inputs()
        except BadInput as problem:
            self._finding.problem = problem
            return None
        if saved is None or self._graph.gpu is None:
            return saved
        pairs = zip(saved, self._graph.inputs, strict=True)
        return [laid_out(TensorSpec.of(tensor), tensor, spec.device) for tensor, spec in pairs]

    def _layouts(self, repeat: int) -> Iterator[Sequence[TensorSpec]]:
        """Other sizes that the compiled code serves, and else those that it was compiled at."""
        if self._build is not None:
            for specs in variants.other_sizes(self._graph, repeat):
                if self._build.fits(replace(self._graph, inputs=specs).example):
                    yield specs
        yield self._graph.inputs

    def _generated(self, specs: Sequence[TensorSpec], seed: int) -> dict[int, Tensor]:
        if self._checker.generator is None:
            return {}
        self._begin("running the generator")
        torch.manual_seed(seed)
        try:
            values = self._checker.generator(list(specs), seed)
        except Exception as error:
            raise GeneratorError(f"the generator raised {summary(error)}") from error
        self._begin("looking for inputs")
        if values is not None and (
            not isinstance(values, list | tuple) or len(values) != len(specs)
        ):
            raise GeneratorError(f"the generator must return None, or a list of {len(specs)}")
        given = {index: value for index, value in enumerate(values or ()) if value is not None}
        for index, value in given.items():
            if not isinstance(value, Tensor) or value.shape != specs[index].shape:
                wanted = f"a tensor of the shape {list(specs[index].shape)}"
                raise GeneratorError(f"the generator's input {index} is not {wanted}")
        return given

    def _compile(self, comparison: Comparison) -> Build:
        self._begin("compiling")
        graph, inputs = self._graph, comparison.fresh_inputs()
        if free_numbers_reader(graph)(*inputs) != graph.example:
            self._graph = graph = _at_sizes_of(graph, comparison)
        try:
            build = self._referee.compile(graph, inputs)
        except NotCompiledError as error:
            if error.is_failure or not graph.free_numbers:
                raise
            # As the JIT does with a backend that takes no symbolic sizes.
            self._graph = variants.with_fixed_sizes(graph)
            build = self._referee.compile(self._graph, comparison.fresh_inputs())
        self._build = build
        self._finding.compile_seconds = None if build.is_from_disk else build.seconds
        return build

    def _time(self, comparison: Comparison, build: Build) -> None:
        assert build.function is not None
        functions = uncompiled(self._graph), build.function
        rounds = [[comparison.run(one).seconds for one in functions] for _ in range(TIMED_RUNS)]
        eager, compiled = map(min, zip(*rounds, strict=True))
        self._finding.eager_seconds, self._finding.compiled_seconds = eager, compiled

    def _explain(self, comparison: Comparison, difference: Difference, seed: int) -> None:
        finding, recording, inputs = self._finding, self._recording, comparison.inputs
        finding.verdict, finding.detail = WRONG, str(difference)
        finding.largest_difference = difference.largest
        graph = self._graph
        if graph.is_dynamic:
            graph = _at_sizes_of(graph, comparison)

        def write(shown: Graph, *lines: str) -> None:
            title = f"A wrong answer of {self._request.backend_name}, in {recording.place}."
            options = {"seed": seed, "cuda_graphs": recording.settings.cuda_graphs}
            path = write_script(
                self._request, recording.name, [title, *lines], shown, inputs, **options
            )
            finding.script = os.fspath(path)

        def compare(beginning: Graph) -> Difference | None:
            self._begin("looking for it")
            return self._referee.compile_and_compare(beginning, inputs, seed)

        self._begin("writing a script")
        write(graph, str(difference))
        found = first_divergence(graph, inputs, difference.is_only_in_gradients, compare)
        if found is None:
            maker = difference.node(graph)
            result = f"; that result is from {_described(maker)}" if maker else ""
            finding.first_node = f"none: only the whole graph is wrong{result}"
        else:
            finding.first_node = f"node {found.node}, {_described(graph.nodes[found.node])}"
            write(
                found.graph, f"The graph is cut after {finding.first_node}.", str(found.difference)
            )


def _at_sizes_of(graph: Graph, comparison: Comparison) -> Graph:
    outputs = comparison.run(uncompiled(graph)).outputs
    pairs = zip(outputs, graph.output_specs, strict=True)
    return graph.at(comparison.inputs, [one.requires_grad_(s.requires_grad) for one, s in pairs])


def _described(node: Node) -> str:
    place = f" in {node.origin.filename}, line {node.origin.line}" if node.origin else ""
    return f"{node.op.name}{place}"


def _proves_nothing(comparison: Comparison) -> bool:
    floats = made_by(comparison.graph, comparison.expected)
    is_any_lost = any(tensor.isnan().all() for tensor in floats)
    return is_any_lost or (bool(floats) and not any(tensor.isfinite().any() for tensor in floats))


def _is_present(device: torch.device) -> bool:
    if device.type in ("cpu", "meta"):
        return True
    return device.type == "cuda" and (device.index or 0) < torch.cuda.device_count()
