"""The CPU's part in a pass that otherwise runs on a discrete card."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from colibri_py._native import Buffer, Lot, Recording
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.moe_block import MoeBlock
from colibri_py.runtime.tensor import Floats, Tensor
from colibri_py.streaming.lots import Places
from colibri_py.streaming.workplace import write_table

_MOST_SLOTS = 128  # at a time. A slot is a row's choice of an expert.


class CpuShare:
    """Computes some of a layer's experts where they lie, and writes their outputs on the card."""

    def __init__(self, card: Backend, cpu: Backend) -> None:
        self._card, self._cpu = card, cpu
        self._tensors: dict[tuple[str, int, int], Tensor] = {}

    def compute(self, block: MoeBlock, x: Floats, ids: NDArray[np.int32], places: Places) -> None:
        """`x` and `ids` are the block's, as the host has them."""
        table = self._tensor("table", 1, block.experts.table.cols)
        write_table(self._cpu, table, places)
        storage = list({place.buffer for place in places.values()})
        biases = self._biases(block, places)
        chosen, is_ours = ids.ravel(), np.zeros(table.cols // 2, bool)
        is_ours[list(places)] = True
        slots = np.flatnonzero(is_ours[chosen])
        slots = slots[np.argsort(chosen[slots], kind="stable")]  # so that each expert is read once
        for first in range(0, len(slots), _MOST_SLOTS):
            own = slots[first : first + _MOST_SLOTS]
            outputs = self._outputs(
                block, x[own // ids.shape[1]], chosen[own], table, storage, biases
            )
            for slot, output in zip(own.tolist(), outputs, strict=True):
                self._card.write(block.outputs.row_range(slot, 1), output)

    def _outputs(
        self,
        block: MoeBlock,
        x: Floats,
        ids: NDArray[np.int32],
        table: Tensor,
        storage: Sequence[Buffer],
        biases: Tensor | None,
    ) -> Floats:
        own_x, own_ids, outputs = (
            self._tensor(role, _MOST_SLOTS, cols).row_range(0, len(ids))
            for role, cols in (("x", block.x.cols), ("ids", 1), ("outputs", block.outputs.cols))
        )
        self._cpu.write(own_x, x)
        self._cpu.write(own_ids, ids)
        recording = Recording()
        layout, activation = block.experts.layout, block.activation
        recording.moe_block_begin(
            own_x, own_ids, table, storage, layout, activation, biases, outputs, Lot.ONLY
        )
        self._cpu.compile(recording)()
        return self._cpu.read(outputs)

    def _biases(self, block: MoeBlock, places: Places) -> Tensor | None:
        """Only the rows of these experts are fetched from the card."""
        if block.biases is None:
            return None
        own = self._tensor("biases", block.experts.table.cols // 2, block.biases.cols)
        for expert in places:
            values = self._card.read(block.biases.row_range(expert, 1))
            self._cpu.write(own.row_range(expert, 1), values)
        return own

    def _tensor(self, role: str, rows: int, cols: int) -> Tensor:
        if (role, rows, cols) not in self._tensors:
            self._tensors[role, rows, cols] = self._cpu.tensor(rows, cols)
        return self._tensors[role, rows, cols]
