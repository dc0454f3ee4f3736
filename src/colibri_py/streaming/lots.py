"""Which of a layer's experts a pass needs, and in what lots a GPU takes them. This only counts."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from colibri_py._native import LOT_EXPERTS, LOT_SLOTS
from colibri_py.runtime.slots import Slot

Places = Mapping[int, Slot]  # by expert: where its first byte is


class Routed:
    """What a router chose, given as `[rows, top_k]`.

    Attributes:
        experts: The distinct ones, ending with the last row's best. They are read and released in
            this order, so the cache keeps what the next token may want.
        is_crowded: There are so many choices that the experts must be taken in lots.
    """

    def __init__(self, ids: NDArray[np.int32]) -> None:
        self.ids = ids
        self.is_crowded = ids.size > LOT_SLOTS
        self._most_slots = max(len(ids), LOT_SLOTS)
        if not self.is_crowded:
            self.experts = list(reversed(dict.fromkeys(ids[::-1].ravel().tolist())))
            return
        last_use = np.zeros(len(self.rows), np.intp)
        np.maximum.at(last_use, ids[:, ::-1].ravel(), np.arange(1, ids.size + 1))
        self.experts = np.argsort(last_use)[-np.count_nonzero(last_use) :].tolist()

    @cached_property
    def rows(self) -> list[int]:
        """By expert: how many chose it."""
        counts: list[int] = np.bincount(self.ids.ravel()).tolist()
        return counts

    def lots(self, places: Places) -> list[Places]:
        """As csrc/core/operations.h limits them, in the order given."""
        if not self.is_crowded:
            return [places] if places else []
        lots: list[dict[int, Slot]] = []
        room = 0
        for expert, place in places.items():
            if self.rows[expert] > room or len(lots[-1]) == LOT_EXPERTS:
                lots.append({})
                room = self._most_slots
            lots[-1][expert] = place
            room -= self.rows[expert]
        return list(lots)
