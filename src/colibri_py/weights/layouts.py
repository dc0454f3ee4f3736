"""How each entry of a manifest is held at given bits, and so how much memory it takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from colibri_py._native import Format, MatrixLayout
from colibri_py.errors import CheckpointError, InputError
from colibri_py.runtime.backend import round_up
from colibri_py.weights.config import Config
from colibri_py.weights.experts import ExpertGroup
from colibri_py.weights.manifest import ExpertsEntry, Manifest, MatrixEntry
from colibri_py.weights.matrices import (
    Precision,
    Stored,
    StoredMatrix,
    format_for_floats,
    held_runs,
    is_quantized,
)
from colibri_py.weights.source import Source

AS_STORED = 16  # the bits at which nothing is converted
_RUN_ALIGNMENT = 256


class Held(NamedTuple):
    """A matrix of the trunk.

    Attributes:
        runs: Packed. There are several only if its parts are stored in different formats.
        stored: Each of its parts, or nothing if it is computed on loading.
        streams_with: The layer with which it may be left on disk.
    """

    runs: list[MatrixLayout]
    stored: list[Stored]
    streams_with: int | None = None

    @property
    def size(self) -> int:
        return self.placed(0)[-1].end

    def placed(self, offset: int) -> list[MatrixLayout]:
        """Its runs, one after another from `offset` on."""
        placed = []
        for run in self.runs:
            placed.append(run.placed(offset, offset + run.scales))
            offset += round_up(run.end, _RUN_ALIGNMENT)
        return placed

    def part_layouts(self, offset: int = 0) -> Iterator[MatrixLayout]:
        """Where the rows of each of `stored` are in `placed(offset)`."""
        runs, first = self.placed(offset), 0
        for stored in self.stored:
            if first == runs[0].rows:
                runs, first = runs[1:], 0
            yield runs[0].row_range(first, stored.layout.rows)
            first += stored.layout.rows


class Layouts(NamedTuple):
    """Tensors are left out: at any bits they hold four bytes for each value."""

    matrices: dict[MatrixEntry, Held]
    experts: dict[ExpertsEntry, ExpertGroup]
    widest_sent_row: int  # as `widest_block_row`, of the experts that are elsewhere

    @property
    def formats(self) -> frozenset[Format]:
        experts = [group.layout for group in self.experts.values()]
        layouts = [run for held in self.matrices.values() for run in held.runs]
        layouts += [matrix for each in experts for matrix in (each.gate, each.up, each.down)]
        return frozenset(layout.format for layout in layouts)

    @property
    def widest_block_row(self) -> int:
        """The most numbers that one token's experts put out in a layer."""
        widths = (entry.top_k * group.layout.down.rows for entry, group in self.experts.items())
        return max([self.widest_sent_row, *widths])


def lay_out(manifest: Manifest, source: Source, bits: int) -> Layouts:
    """Checks every shape of the trunk, and those of each layer's first expert."""
    matrices = {}
    with blaming(source.config):
        for entry in manifest.trunk:
            for array in entry.formula.inputs if entry.formula else ():
                source.floats(array)
            if isinstance(entry, MatrixEntry):
                matrices[entry] = _held(entry, source, bits)
        experts = {entry: source.experts(entry, bits) for entry in manifest.experts}
    sent = (entry.top_k * each.width for entry, each in manifest.elsewhere.items())
    return Layouts(matrices, experts, max(sent, default=0))


@contextmanager
def blaming(config: Config) -> Iterator[None]:
    """A shape that a format or an operation refuses came from the config."""
    try:
        yield
    except InputError as error:
        raise CheckpointError(f"{config.path} has sizes that cannot be run: {error}") from None


def _held(entry: MatrixEntry, source: Source, bits: int) -> Held:
    if entry.formula:
        if source.config.quantized_types:  # The formula's inputs may have been rounded already.
            bits = AS_STORED
        held_as = format_for_floats(Format.F32, entry.cols, bits, entry.precision)
        kept = [source.find(part, entry) for part in entry.parts if source.has(part.own_tensor)]
        # A container has it ready. A config alone only implies a format, which is not this one's.
        if kept and isinstance(kept[0], StoredMatrix) and is_quantized(kept[0].layout):
            return Held(held_runs(kept, bits, entry.precision), kept)
        return Held([MatrixLayout.packed(held_as, entry.rows, entry.cols)], kept)
    stored = [source.find(part, entry) for part in entry.parts]
    # Routers and their like stay in memory: they are small, and may be run a layer early.
    stays = entry.precision is Precision.FULL
    return Held(held_runs(stored, bits, entry.precision), stored, None if stays else entry.layer)
