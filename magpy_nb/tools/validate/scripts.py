"""Writes a script that shows a wrong answer with no notebook and no recording, and runs one."""

from __future__ import annotations

import base64
import io
import os
import pprint
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from magpy_nb.builds.drafts import write_whole
from magpy_nb.ir.graph import Graph
from magpy_nb.tools.command import FINE, FOUND, printable
from magpy_nb.tools.recordings import graphs
from magpy_nb.tools.validate.messages import Request
from magpy_nb.tools.validate.referee import Referee, as_captured

# Larger inputs go in a file beside the script.
MAX_INLINE_BYTES = 1 << 20
_OPTIONS = "backend", "baseline", "rtol", "atol", "metric"
# Nothing from a recording may be in the first two lines, where Python looks for an encoding.
_TEMPLATE = """\
# Run this with Python. It exits with 1 while the answer is wrong, and with 0 once it is right.
#
{comments}

from pathlib import Path

from magpy_nb.tools.targets import Target
from magpy_nb.tools.validate.scripts import reproduce

OPTIONS = {options}

# As in a recording. Values are numbered: first the {count} inputs, and then the nodes' results.
GRAPH = {graph}

INPUTS = {inputs}

if __name__ == "__main__":
    raise SystemExit(reproduce(GRAPH, INPUTS, **OPTIONS))
"""


def write_script(
    request: Request,
    name: str,
    comments: Sequence[str],
    graph: Graph,
    inputs: Sequence[Tensor],
    **more_options: Any,
) -> Path:
    """If the folder for scripts can't be written to, a temporary one stands in."""
    buffer = io.BytesIO()
    torch.save([tensor.detach() for tensor in inputs], buffer)
    data, files = buffer.getvalue(), {}
    if len(data) > MAX_INLINE_BYTES:
        files[f"{name}.pt"] = data
        source = f"Path(__file__).with_name({f'{name}.pt'!r})"
    else:
        source = f'"""\n{base64.encodebytes(data).decode()}"""'
    options = {option: getattr(request, option) for option in _OPTIONS} | more_options
    files[f"wrong_{name}.py"] = _TEMPLATE.format(
        comments="\n".join(f"# {printable(line)}" for line in comments),
        options=_literal(options),
        count=len(inputs),
        graph=_literal(graphs.encode(graph)),
        inputs=source,
    ).encode()
    try:
        return _write(request.scripts, files)
    except OSError:
        return _write(Path(tempfile.mkdtemp(prefix="magpy-")), files)


def _write(folder: Path, files: dict[str, bytes]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        write_whole(folder / name, content)
    return folder / name


def _literal(value: object) -> str:
    return pprint.pformat(value, width=100, compact=True, sort_dicts=False)


def reproduce(
    content: dict[str, Any], inputs: str | Path, seed: int, cuda_graphs: bool, **options: Any
) -> int:
    """`cuda_graphs` only tells a reader how the graph was run. Its code is the same either way."""
    os.environ["MAGPY_STRICT"] = "1"
    graph, referee = graphs.decode(content), Referee(Request(**options))
    data = inputs.read_bytes() if isinstance(inputs, Path) else base64.b64decode(inputs)
    tensors = torch.load(io.BytesIO(data), weights_only=True)
    for tensor, spec in zip(tensors, graph.inputs, strict=True):
        tensor.requires_grad_(spec.requires_grad)
    try:
        with as_captured(graph):
            difference = referee.compile_and_compare(graph, tensors, seed)
    finally:
        referee.compiler.close()
    print("pass" if difference is None else f"wrong answer: {difference}")
    return FINE if difference is None else FOUND
