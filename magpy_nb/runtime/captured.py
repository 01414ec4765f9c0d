"""What `magpy_nb.graphs()` lists."""

from __future__ import annotations

from collections.abc import Sequence

from magpy_nb.builds.export import ExportedCode, export, own_target
from magpy_nb.report.labels import source_label
from magpy_nb.runtime.graphs import SharedGraph

_COMMENTS = {"python": "#", "cpp": "//"}


class CapturedGraph:
    """The tensor work of one region. Its code is generated on request, in another process.

    Attributes:
        key: As in `stats().to_frame("graphs")`.
    """

    # The private members are for `%magpy save` too.
    _label = staticmethod(source_label)

    def __init__(self, under_each_backend: Sequence[SharedGraph]) -> None:
        first = under_each_backend[0]
        self.key = first.graph.key
        self._graph = first.graph
        self._origin = origin = first.log.origin
        backends = (shared.backend for shared in under_each_backend)
        backend = max(backends, key=lambda one: (one.is_inductor, bool(one.cuda_graphs)))
        self._backend, self._cuda_graphs = backend.name, bool(backend.cuda_graphs)
        self._usages = [shared.usage for shared in under_each_backend]
        self._place = f"{source_label(origin.filename)}, line {origin.line}, in {origin.function}"
        self._listings: dict[str, ExportedCode] = {}

    def __repr__(self) -> str:
        return f"<graph {self.key[:8]}: {len(self._graph.nodes)} operations, at {self._place}>"

    def source(self, target: str | None = None) -> str:
        """Return the kernels that Inductor generates, and the Python that calls them.

        Args:
            target: "cpu" for C++, or a GPU's architecture, such as "sm_90", for Triton. That needs
                no GPU. The default is the device that the graph was captured on.

        Raises:
            ValueError: The target is unknown.
            ImportError: The target is a GPU, and Triton is not installed.
            RuntimeError: Inductor can't compile the graph.
        """
        target = own_target(self._graph) if target is None else target
        parts = self._listing(target, with_ptx=False).parts
        return "\n\n".join(f"{_COMMENTS[p.language]} {p.name}\n{p.text}\n" for p in parts)

    def ptx(self, target: str) -> str:
        """Return the PTX of the kernels in `source(target)`, for a GPU's architecture."""
        if target == "cpu":
            raise ValueError('PTX is for a GPU: give a target such as "sm_90"')
        kernels = self._listing(target, with_ptx=True).kernels or {}
        return "\n".join(f"// {name}\n{kernel.ptx}" for name, kernel in kernels.items())

    def _listing(self, target: str, with_ptx: bool) -> ExportedCode:
        known = self._listings.get(target)
        if known is None or (with_ptx and known.kernels is None):
            self._listings[target] = export(self._graph, target, with_ptx)
        return self._listings[target]
