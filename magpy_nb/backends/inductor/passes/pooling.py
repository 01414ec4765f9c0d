"""The gradient of a max-pool whose windows tile the image, as an element-wise op on the CPU.

Inductor works out 64-bit positions, and has torch scatter the gradient to them. But where windows
don't overlap, a pixel's gradient is its window's if it won there, and else zero. So the forward
pass notes each window's winner, as a float, which fills the same vector lanes as the image does.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from magpy_nb.backends.inductor.passes import nodes
from magpy_nb.backends.symbols import is_symbolic
from magpy_nb.torch_compat.inductor import stored_contiguously

MAX_WINDOW = 16
Window = tuple[int, int]


def spread_pooled_gradients(graph: fx.Graph) -> None:
    for node in nodes.aten_calls(graph):
        if node.target is not torch.ops.aten.max_pool2d_with_indices_backward.default:
            continue
        given = nodes.arguments(node)
        pool = _source(given["indices"])
        if pool is None or (window := _tiling_window(pool)) is None:
            continue
        with graph.inserting_before(pool):
            both = nodes.call(graph, _pool, pool.args[0], window, _layout(nodes.value_of(pool)[0]))
            winners = nodes.call(graph, operator.getitem, both, 1)
            for largest in [part for part in pool.users if part.args[1] == 0]:
                nodes.replace(largest, nodes.call(graph, operator.getitem, both, 0, like=largest))
        result = nodes.value_of(node)
        operands = given["grad_output"], winners, window, tuple(result.shape[2:]), _layout(result)
        nodes.replace(node, nodes.call(graph, _spread, *operands, like=node))


def _layout(tensor: Tensor) -> torch.memory_format:
    return torch.contiguous_format if tensor.is_contiguous() else torch.channels_last


def _source(positions: fx.Node) -> fx.Node | None:
    pool = positions.all_input_nodes[0] if positions.target is operator.getitem else None
    return pool if pool and pool.target is torch.ops.aten.max_pool2d_with_indices.default else None


def _tiling_window(pool: fx.Node) -> Window | None:
    given = nodes.arguments(pool)
    image, window = nodes.value_of(given["self"]), _pair(given["kernel_size"])
    is_tiled = _pair(given["stride"] or window) == window and not given["ceil_mode"]
    is_plain = _pair(given["padding"]) == (0, 0) and _pair(given["dilation"]) == (1, 1)
    is_suited = image.is_cpu and image.dim() == 4 and window[0] * window[1] <= MAX_WINDOW
    is_suited = is_suited and not is_symbolic(*image.shape[2:])
    return window if is_tiled and is_plain and is_suited and image.numel() else None


def _pair(sizes: Sequence[int] | int) -> Window:
    return (sizes, sizes) if isinstance(sizes, int) else (sizes[0], sizes[-1])


def _pool(image: Tensor, window: Window, layout: torch.memory_format) -> tuple[Tensor, Tensor]:
    """Winners have their channels last. As in eager: the first of equals, or the last NaN."""
    pixels = image.permute(0, 2, 3, 1)
    windows = pixels.unfold(1, window[0], window[0]).unfold(2, window[1], window[1])
    best, *others = (pixel for row in windows.unbind(-2) for pixel in row.unbind(-1))
    winners = torch.zeros_like(best)
    for number, pixel in enumerate(others, 1):
        wins = (pixel > best) | (pixel != pixel)
        best, winners = torch.where(wins, pixel, best), torch.where(wins, number, winners)
    largest = stored_contiguously(best).permute(0, 3, 1, 2)
    return largest.contiguous(memory_format=layout), stored_contiguously(winners)


def _spread(
    gradient: Tensor, winners: Tensor, window: Window, image: Window, layout: torch.memory_format
) -> Tensor:
    batch, rows, columns, channels = winners.shape
    numbers = torch.arange(window[0] * window[1], device=winners.device).to(winners.dtype)
    has_won = winners[:, :, None, :, None] == numbers.view(window[0], 1, window[1], 1)
    gradient = stored_contiguously(gradient.permute(0, 2, 3, 1))
    spread = torch.where(has_won, gradient[:, :, None, :, None], 0)
    height, width = rows * window[0], columns * window[1]
    spread = spread.reshape(batch, height, width, channels).permute(0, 3, 1, 2)
    # Pixels beyond the last whole window have no gradient.
    spread = torch.constant_pad_nd(spread, [0, image[1] - width, 0, image[0] - height])
    return spread.contiguous(memory_format=layout)
