"""The CPU's part in a token that otherwise runs on a discrete card."""

from collections.abc import Sequence

import numpy as np

from colibri_py._native import Buffer, Recording
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.moe_block import LateExperts
from colibri_py.streaming.workplace import Places, write_table


class CpuShare:
    """Computes some of one layer's experts for one row, and writes their outputs on the card."""

    def __init__(
        self, card: Backend, cpu: Backend, storage: Sequence[Buffer], late: LateExperts
    ) -> None:
        self._card, self._cpu = card, cpu
        block = late.block
        self._x, self._ids, self._table, self._outputs = (
            cpu.tensor(tensor.rows, tensor.cols)
            for tensor in (block.x, block.routing.ids, block.experts.table, block.outputs)
        )
        recording = Recording()
        layout, activation = block.experts.layout, block.activation
        recording.moe_block_begin(
            self._x, self._ids, self._table, storage, layout, activation, self._outputs
        )
        self._run = cpu.compile(recording)
        self._ranked: list[int] = []

    def take_input(self, late: LateExperts) -> None:
        """Waits for the card."""
        ids = self._card.read(late.block.routing.ids, np.int32)
        self._cpu.write(self._ids, ids)
        self._cpu.write(self._x, self._card.read(late.block.x))
        self._ranked = ids[0].tolist()

    def compute(self, places: Places, late: LateExperts) -> None:
        write_table(self._cpu, self._table, places)
        self._run()
        outputs = self._cpu.read(self._outputs)
        for rank, expert in enumerate(self._ranked):
            if expert in places:
                self._card.write(late.block.outputs.row_range(rank, 1), outputs[rank])
