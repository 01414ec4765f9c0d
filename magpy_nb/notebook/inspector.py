"""The widget's two pages about one graph. Code and passes are worked out only when asked for."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any

import ipywidgets

from magpy_nb.backends.parts import Part
from magpy_nb.builds.export import ExportedCode, export, own_target
from magpy_nb.notebook.views import code, markup
from magpy_nb.notebook.views.drawing import draw
from magpy_nb.report.descriptions import describe_effects, describe_guards
from magpy_nb.report.labels import source_label
from magpy_nb.runtime.graphs import SharedGraph

GPU_TARGETS = ("sm_80", "sm_90")
MAX_KERNELS = 40
WORKING = "Lowering it in another process. This takes some seconds."
_WRAPPING = {"flex_flow": "row wrap"}


class Inspector:
    def __init__(self) -> None:
        self._graphs: list[SharedGraph] = []
        self._listings: dict[tuple[str, str], ExportedCode | str] = {}
        self._choice = ipywidgets.Dropdown(layout={"width": "30em", "max_width": "95%"})
        self._target = ipywidgets.Dropdown(layout={"width": "7em"})
        self._step = ipywidgets.Select(rows=14, layout={"width": "20em", "flex": "none"})
        self._details, self._code = ipywidgets.HTML(), ipywidgets.HTML()
        self._change = ipywidgets.HTML(layout={"flex": "1 1 30em", "min_width": "0"})
        self._drawn: SharedGraph | None = None
        self._choice.observe(self._on_choice, "index")
        self._target.observe(lambda _: self._show_listing(), "value")
        self._step.observe(lambda _: self._show_step(), "index")
        self.graph_page = ipywidgets.VBox([self._controls("Show code"), self._code, self._details])
        steps = ipywidgets.HBox([self._step, self._change], layout=_WRAPPING)
        self.passes_page = ipywidgets.VBox([self._controls("Record passes"), steps])

    def offer(self, graphs: list[SharedGraph]) -> None:
        """The choice stays where it is. At first it is the largest graph."""
        labels = tuple(_label(at, shared) for at, shared in enumerate(graphs))
        if graphs != self._graphs or labels != self._choice.options:
            chosen, self._graphs = self._chosen, graphs
            largest = max(graphs, key=lambda shared: len(shared.graph.nodes), default=None)
            self._choice.options = labels
            if largest is not None:
                self._choice.index = graphs.index(chosen if chosen in graphs else largest)
            self._on_choice()

    @property
    def _chosen(self) -> SharedGraph | None:
        index = self._choice.index
        return None if index is None or index >= len(self._graphs) else self._graphs[index]

    @property
    def _listing(self) -> ExportedCode | str | None:
        shared = self._chosen
        return (
            None if shared is None else self._listings.get((shared.graph.key, self._target.value))
        )

    def _controls(self, action: str) -> Any:
        button = ipywidgets.Button(description=action)
        button.on_click(self._request_listing)
        return ipywidgets.HBox([self._choice, self._target, button], layout=_WRAPPING)

    def _on_choice(self, change: object = None) -> None:
        shared = self._chosen
        if shared is not self._drawn:
            self._drawn = shared
            self._details.value = "" if shared is None else _details(shared)
            own = [] if shared is None else [own_target(shared.graph)]
            self._target.options = list(dict.fromkeys([*own, *GPU_TARGETS]))
            self._target.index = 0
            self._show_listing()

    def _request_listing(self, button: object) -> None:
        shared, target = self._chosen, self._target.value
        if shared is None or isinstance(self._listing, ExportedCode) or self._listing == WORKING:
            return
        self._listings[shared.graph.key, target] = WORKING
        self._show_listing()
        work = functools.partial(self._make_listing, shared, target)
        threading.Thread(target=work, name="magpy listing", daemon=True).start()

    def _make_listing(self, shared: SharedGraph, target: str) -> None:
        try:
            made: ExportedCode | str = export(shared.graph, target, with_binaries=False)
        except (ImportError, RuntimeError, OSError) as error:
            made = str(error)
        self._listings[shared.graph.key, target] = made
        self._show_listing()

    def _show_listing(self) -> None:
        listing = self._listing
        if isinstance(listing, ExportedCode):
            self._code.value = _generated_code(listing.parts)
            self._step.options = [f"{at}. {one.step}" for at, one in enumerate(listing.versions, 1)]
            self._step.index = 0
        else:
            self._code.value = markup.page(markup.note(listing)) if listing else ""
            self._step.options = []
        self._show_step()

    def _show_step(self) -> None:
        listing, at = self._listing, self._step.index
        if isinstance(listing, ExportedCode) and at is not None:
            self._change.value = markup.page(code.step(listing.versions, at))
        else:
            idle = "Choose a graph and a target, and press Record passes."
            self._change.value = markup.page(markup.note(listing if type(listing) is str else idle))


def _label(at: int, shared: SharedGraph) -> str:
    filename, line, _ = shared.log.origin
    place = f"{os.path.basename(source_label(filename))}, line {line}"
    return f"{at + 1}. {place}: {markup.count(len(shared.graph.nodes), 'op')}"


def _generated_code(parts: list[Part]) -> str:
    *kernels, call = parts
    shown = [
        markup.folded(name, code.listing(text.splitlines(), language), is_open=not at)
        for at, (name, language, text) in enumerate([*kernels[:MAX_KERNELS], call])
    ]
    if len(kernels) > MAX_KERNELS:
        shown.append(
            markup.note(f"{MAX_KERNELS} of {len(kernels)} kernels. source() has them all.")
        )
    inside = markup.tag("div", *shown, style="margin-left: 1em")
    return markup.page(markup.folded("Generated code", inside, is_open=True))


def _details(shared: SharedGraph) -> str:
    guards, effects = describe_guards(shared.steps), describe_effects(shared.effects)
    return markup.page(
        markup.folded("Operations", draw(shared.graph), is_open=True),
        markup.folded(markup.count(len(guards), "guard"), code.listing(guards)),
        markup.folded(markup.count(len(effects), "effect"), code.listing(effects)),
    )
