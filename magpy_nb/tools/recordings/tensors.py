"""The inputs of one run, as raw bytes in a file beside the recording."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from magpy_nb import torch_compat
from magpy_nb.builds.drafts import Draft
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.tools import storage
from magpy_nb.tools.command import BadInput
from magpy_nb.tools.recordings import fields, graphs
from magpy_nb.tools.recordings.fields import FormatError, each, field

SUFFIX = ".inputs"
# Every element's size divides this, so a block that starts at a multiple serves any dtype.
ALIGNMENT = 16

_CPU = torch.device("cpu")
digest = fields.matching("[0-9a-f]{64}", "a SHA-256 digest")
_file_name = fields.matching(rf"[\w-]{{1,100}}\{SUFFIX}", f"the name of an {SUFFIX} file")


class Placed(NamedTuple):
    spec: TensorSpec
    block: int
    offset: int  # in bytes


@dataclass(frozen=True, slots=True)
class SavedInputs:
    """The file is a row of blocks of memory. Tensors that overlap lie in the same one."""

    path: Path
    sha256: str
    blocks: tuple[int, ...]  # their sizes
    tensors: tuple[Placed, ...]

    def load(self) -> list[torch.Tensor]:
        checksum, blocks = hashlib.sha256(), []
        with storage.opened(self.path) as (file, size):
            if size != sum(self.blocks):
                raise BadInput(self.path, f"it has {size} bytes in place of {sum(self.blocks)}")
            for length in self.blocks:
                blocks.append(torch.empty(length, dtype=torch.uint8, device="cpu"))
                file.readinto(blocks[-1].numpy().data)
                checksum.update(blocks[-1].numpy().data)
        if checksum.hexdigest() != self.sha256:
            raise BadInput(self.path, "it is damaged: its checksum is wrong")
        return [_tensor_in(blocks[block], spec, offset) for spec, block, offset in self.tensors]


class Snapshot(NamedTuple):
    """Copies of a run's inputs, laid out as in the file."""

    blocks: list[torch.Tensor]
    tensors: tuple[Placed, ...]

    def save(self, folder: Path, stem: str) -> SavedInputs:
        """The file is named after its content, so it replaces nothing that differs."""
        checksum = hashlib.sha256()
        with Draft(folder) as draft:
            for block in self.blocks:
                checksum.update(block.numpy().data)
                draft.file.write(block.numpy().data)
            path = draft.publish(file_name(stem, checksum.hexdigest()))
        return SavedInputs(path, checksum.hexdigest(), tuple(map(len, self.blocks)), self.tensors)


def snapshot(inputs: Sequence[torch.Tensor]) -> Snapshot:
    blocks, placed = [], {}
    for number, (start, end, members) in enumerate(_blocks(inputs)):
        blocks.append(_bytes_of(inputs, start, end, members))
        for index in members:
            spec = replace(TensorSpec.of(inputs[index]), device=_CPU)
            placed[index] = Placed(spec, number, _start(inputs[index]) - start if end else 0)
    return Snapshot(blocks, tuple(placed[index] for index in range(len(inputs))))


def file_name(stem: str, sha256: str) -> str:
    return f"{stem}-{sha256[:16]}{SUFFIX}"


def _start(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def _blocks(inputs: Sequence[torch.Tensor]) -> Iterator[tuple[int, int, list[int]]]:
    """Ranges of a storage's bytes, and the inputs in each. A batch doesn't bring its data set."""
    by_storage: dict[int, list[int]] = {}
    for index, tensor in enumerate(inputs):
        if tensor.numel():
            by_storage.setdefault(torch_compat.storage_id(tensor), []).append(index)
        else:
            yield 0, 0, [index]
    for indices in by_storage.values():
        start, end, members = 0, 0, list[int]()
        for index in sorted(indices, key=lambda index: _start(inputs[index])):
            first = _start(inputs[index])
            if first >= end:
                if members:
                    yield start, end, members
                start, members = first - first % ALIGNMENT, []
            members.append(index)
            end = max(end, first + TensorSpec.of(inputs[index]).extent)
        yield start, end, members


def _bytes_of(
    inputs: Sequence[torch.Tensor], start: int, end: int, members: list[int]
) -> torch.Tensor:
    """Whatever lies between the tensors' elements is no input, so it is saved as zeros."""
    block = torch.zeros(end - start, dtype=torch.uint8, device="cpu")
    for tensor in (inputs[index] for index in members if inputs[index].numel()):
        width = tensor.element_size()
        steps = [(n, step) for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step]
        layout = [*(n for n, _ in steps), width], [*(step * width for _, step in steps), 1]
        source = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        source.set_(tensor.untyped_storage(), _start(tensor), *layout)
        block.as_strided(*layout, _start(tensor) - start).copy_(source)
    return block


def _tensor_in(block: torch.Tensor, spec: TensorSpec, offset: int) -> torch.Tensor:
    tensor = torch.empty(0, dtype=spec.dtype, device="cpu")
    tensor.set_(block.untyped_storage(), offset // spec.dtype.itemsize, spec.shape, spec.stride)
    tensor = tensor.conj() if spec.is_conj else tensor
    tensor = torch_compat.negated_lazily(tensor) if spec.is_neg else tensor
    return tensor.detach().requires_grad_(spec.requires_grad)


def encode(saved: SavedInputs) -> dict[str, Any]:
    tensors = [
        graphs.encode_spec(spec) | {"block": block, "offset": offset}
        for spec, block, offset in saved.tensors
    ]
    content = {"file": saved.path.name, "sha256": saved.sha256, "blocks": list(saved.blocks)}
    return content | {"tensors": tensors}


def decode(content: Any, folder: Path, graph: Graph) -> SavedInputs:
    blocks = field(content, "blocks", each(fields.count))

    def placed(entry: Any) -> Placed:
        spec = graphs.decode_spec(entry)
        block = field(entry, "block", fields.between(0, len(blocks) - 1))
        offset = field(entry, "offset", fields.count)
        if offset % spec.dtype.itemsize or offset + spec.extent > blocks[block]:
            raise FormatError("a tensor doesn't fit into its block")
        return Placed(spec, block, offset)

    tensors = field(content, "tensors", each(placed, len(graph.inputs)))
    for index, (wanted, (given, _, _)) in enumerate(zip(graph.inputs, tensors, strict=True)):
        if not _fits(given, wanted):
            raise FormatError(f"tensor {index} is not what the graph takes")
    path = folder / field(content, "file", _file_name)
    return SavedInputs(path, field(content, "sha256", digest), blocks, tensors)


def _fits(given: TensorSpec, wanted: TensorSpec) -> bool:
    sizes, _ = wanted.constants()
    is_differentiable = given.dtype.is_floating_point or given.dtype.is_complex
    return (
        len(sizes) == len(given.shape)
        and all(size in (None, own) for size, own in zip(sizes, given.shape, strict=True))
        and (is_differentiable or not given.requires_grad)
        and (given.dtype, given.is_conj, given.is_neg)
        == (wanted.dtype, wanted.is_conj, wanted.is_neg)
    )
