"""The tensors that a container or a file of prepared weights has for a manifest."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from colibri_py._native import MatrixLayout
from colibri_py.weights.layouts import Held, lay_out
from colibri_py.weights.manifest import ExpertsEntry, Manifest, MatrixEntry
from colibri_py.weights.matrices import Part, Precision, StoredMatrix, held_layout
from colibri_py.weights.source import FileSource, LazyFloats, evaluate
from colibri_py.weights.sources.folder import FolderSource
from colibri_py.weights.sources.mlx.names import parted
from colibri_py.weights.sources.open_files import FileStamp, digest, opened_stamp
from colibri_py.weights.sources.safetensors import StoredTensor


class HeldMatrix(NamedTuple):
    name: str  # of its tensor in a container
    layout: MatrixLayout
    source: StoredMatrix | LazyFloats

    @property
    def is_copy(self) -> bool:
        """Whether the source has this very format, so that nothing is quantized."""
        source = self.source
        return isinstance(source, StoredMatrix) and source.layout.format == self.layout.format

    @property
    def is_transposed(self) -> bool:
        return isinstance(self.source, StoredMatrix) and bool(self.source.column_bytes)


def trunk_contents(
    manifest: Manifest, source: FolderSource, bits: int
) -> tuple[list[StoredTensor], list[HeldMatrix]]:
    """The tensors that are read as plain floats, and the matrices, in the manifest's order."""
    layouts = lay_out(manifest, source, bits).matrices
    tensors: dict[str, StoredTensor] = {}
    matrices: dict[str, HeldMatrix] = {}
    for entry in manifest.trunk:
        inputs = entry.formula.inputs if entry.formula else ()
        for array in (part for each in inputs for part in parted(source.checkpoint, each)):
            stored = source.find_array(array)
            if isinstance(stored, StoredMatrix):
                matrices[array.name] = HeldMatrix(array.name, stored.layout, stored)
            else:
                tensors[array.name] = stored._replace(name=array.name)
        if isinstance(entry, MatrixEntry):
            matrices |= {part.name: part for part in _parts(entry, layouts[entry], source)}
    return [*tensors.values()], [*matrices.values()]


def trunk_matrices(manifest: Manifest, source: FileSource, bits: int) -> list[HeldMatrix]:
    """Those that are multiplied, each once and in the manifest's order."""
    layouts = lay_out(manifest, source, bits).matrices
    parts = (part for entry, held in layouts.items() for part in _parts(entry, held, source))
    return [*{part.name: part for part in parts}.values()]


def expert_contents(
    entry: ExpertsEntry, expert: int, source: FileSource, bits: int
) -> list[HeldMatrix]:
    """One expert's matrices, in the order in which they are held."""
    matrices = []
    for part in entry.parts(expert):
        stored = source.find(part, entry)
        matrices.append(_held(part, held_layout([stored], bits, Precision.ORDINARY), stored))
    return matrices


def all_experts(
    entries: Iterable[ExpertsEntry], source: FileSource, bits: int
) -> Iterator[list[HeldMatrix]]:
    for entry in entries:
        for expert in range(entry.count):
            yield expert_contents(entry, expert, source, bits)


def fingerprint(items: Iterable[HeldMatrix | StoredTensor], config_stamp: FileStamp) -> str:
    """Changes with the config, and with any file that the items come from."""
    files = set()
    for item in items:
        if isinstance(item, StoredTensor):
            files.add(item.file)
        elif isinstance(stored := item.source, StoredMatrix):
            files.update(extent.file for extent, _ in stored.planes(stored.layout))
    return digest(sorted([config_stamp, *map(opened_stamp, files)]))


def _parts(entry: MatrixEntry, held: Held, source: FileSource) -> Iterator[HeldMatrix]:
    if entry.formula:
        yield _held(entry.parts[0], held.runs[0], partial(evaluate, entry.formula, source))
        return
    for part, layout in zip(entry.parts, held.part_layouts(), strict=True):
        yield _held(part, layout, source.find(part, entry))


def _held(part: Part, held: MatrixLayout, source: StoredMatrix | LazyFloats) -> HeldMatrix:
    layout = MatrixLayout.packed(held.format, part.rows, part.cols, held.group)
    return HeldMatrix(part.own_tensor, layout, source)
