"""What a point keeps of one trace."""

from __future__ import annotations

from magpy_nb.assemble.record import Assembled
from magpy_nb.ir.reasons import Origin
from magpy_nb.ir.steps import Kind, TensorStep, Trace
from magpy_nb.report.events import RecordLog, RegionLog
from magpy_nb.report.timings import TimedTurns
from magpy_nb.runtime.graphs import Graphs
from magpy_nb.runtime.runners import Runner


class Record:
    def __init__(
        self,
        trace: Trace,
        assembled: Assembled,
        graphs: Graphs,
        is_of_loop: bool,
        region: RegionLog,
    ) -> None:
        self.log = RecordLog(region, trace.origin, lines=_lines(trace))
        self.runner = Runner(trace, assembled, graphs, is_of_loop, self.log)
        self.steps, self.guards_end = assembled.steps, assembled.guards_end
        self.graph, self.graph_step = assembled.graph, assembled.graph_step
        self.origin, self.cause = trace.origin, trace.cause
        self.returns, self.is_whole = trace.returns, trace.is_whole
        # Whether it has all the ops of a turn, though it may leave the last branch to Python.
        self.covers_turn = trace.is_whole
        # Where the log counts the time that Python runs after it, if it ends at a break.
        self.break_index: int | None = None
        # The places where the values in a tensor give another tensor its size.
        self.sized_by_data = {
            step.sized_at for step in trace.steps if type(step) is TensorStep and step.sized_at
        }
        # The places that can spoil a replay after its graph has run, and how often one has.
        late_steps = self.steps[self.guards_end :]
        self.branches = {step.note for step in late_steps if step.kind is Kind.GUARD}
        self.branches |= self.sized_by_data
        self.late_failures = 0
        is_on_gpu = self.graph is not None and self.graph.gpu is not None
        self.timed_turns = TimedTurns(self.is_whole, self.is_dynamic, is_on_gpu)

    @property
    def is_dynamic(self) -> bool:
        return self.graph is not None and self.graph.is_dynamic


def _lines(trace: Trace) -> frozenset[Origin]:
    nodes = (step for step in trace.steps if type(step) is TensorStep)
    return frozenset(line for node in nodes for line in (*node.callers, node.origin) if line)
