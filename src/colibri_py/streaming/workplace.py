"""Where experts are computed once they are in the memory that the readers fill."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from colibri_py._native import Buffer
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.moe_block import Experts, ExpertSupply, LateExperts
from colibri_py.runtime.tensor import Tensor
from colibri_py.streaming.cache import Use
from colibri_py.streaming.lots import Places, Routed
from colibri_py.weights.experts import ExpertGroup


class Workplace(Protocol):
    """Serves one layer at a time. An expert's place is in use until a wait for the backend.

    Attributes:
        computes_at_once: No wait is needed, since `compute` returns when the work is done.
    """

    computes_at_once: bool

    def add_layer(
        self, source: ExpertGroup, storage: Sequence[Buffer], supply: ExpertSupply
    ) -> Experts:
        """Layers are numbered in the order added. `storage` is what their places lie in."""

    def begin(self, layer: int, use: Use, routed: Routed, ready: Places) -> None:
        """List experts for the MoE operation that runs next. Some may be left to `compute`."""

    def compute(self, landed: Places, late: LateExperts) -> None:
        """Compute these experts, and any that `begin` left."""

    def abandon(self) -> None:
        """Give up a layer that an error or Ctrl-C left half done."""

    def counters(self) -> dict[str, int]: ...


class InPlace:
    """The backend computes experts where they lie."""

    def __init__(self, backend: Backend) -> None:
        self.computes_at_once = not backend.is_gpu  # a GPU only queues its work
        self._backend = backend
        self._tables: list[Tensor] = []
        self._layer = 0
        self._lots_of: Callable[[Places], list[Places]] = _one_lot
        self._left: list[Places] = []  # by `begin`

    def add_layer(
        self, source: ExpertGroup, storage: Sequence[Buffer], supply: ExpertSupply
    ) -> Experts:
        self._tables.append(self._backend.lasting_tensor(1, 2 * source.count))
        return Experts(source.layout, self._tables[-1], storage, supply)

    def begin(self, layer: int, use: Use, routed: Routed, ready: Places) -> None:
        self._layer = layer
        self._lots_of = routed.lots if self._backend.is_gpu else _one_lot
        first, *self._left = self._lots_of(ready) or [{}]
        write_table(self._backend, self._tables[layer], first)

    def compute(self, landed: Places, late: LateExperts) -> None:
        lots, self._left = self._left + self._lots_of(landed), []
        for lot in lots:
            write_table(self._backend, self._tables[self._layer], lot)
            late.compute()

    def abandon(self) -> None:
        pass

    def counters(self) -> dict[str, int]:
        return {}


def _one_lot(places: Places) -> list[Places]:
    return [places] if places else []


def write_table(backend: Backend, table: Tensor, places: Places) -> None:
    """Make these experts the only ones that the next MoE operation on `table` computes."""
    addresses = np.zeros(table.cols // 2, np.uint64)
    for expert, (buffer, offset) in places.items():
        addresses[expert] = buffer.address + offset
    backend.write(table, addresses)
