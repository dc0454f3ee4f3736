"""One recorded pass through a network, which serves every batch of one shape."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from colibri_py import _native
from colibri_py.runtime.backend import Backend, Memory, Step
from colibri_py.runtime.draws import REQUEST_WORDS, Drawn, DrawRequest
from colibri_py.runtime.graph import Graph, Placed
from colibri_py.runtime.hook import Hook
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.scratch import Scratch
from colibri_py.runtime.shape import Shape
from colibri_py.runtime.state_layout import PageKey, StateMemory, StateTables, pages_for
from colibri_py.runtime.tensor import Floats, Tensor

Progress = Callable[[float], None]


class PlacedNetwork(NamedTuple):
    """A network, with the memory that its handles stand for."""

    forward: Callable[[Graph, Tensor], Tensor]
    weights: Placed
    state: StateMemory
    layer_steps: dict[int, Step]
    widest_block_row: int  # as Layouts has it
    feeds_head: bool = False


class ForwardPass:
    """`hidden_in` and `hidden_out` are the graph's, and hold until the next pass of its phase."""

    def __init__(
        self,
        network: PlacedNetwork,
        memory: Memory,
        scratch: Scratch,
        shape: Shape,
        hook: Hook | None = None,
    ) -> None:
        self.shape = shape
        spans = len(shape.lengths)
        words = sum(shape.output_counts) * REQUEST_WORDS if shape.draws else 0
        self._inputs = memory.tensor(spans + shape.rows + words, 1)  # starts, ids and requests
        windows, cols = network.state.layout.page_sizes, 2 * pages_for(shape.longest)
        tables = {window: memory.tensor(spans, cols) for window in windows}
        self._tables = StateTables(network.state, tables, memory.tensor(spans, 2))
        starts, ids = self._inputs.row_range(0, spans), self._inputs.row_range(spans, shape.rows)
        g = Graph(
            memory,
            starts,
            shape,
            weights=network.weights,
            state=self._tables,
            scratch=scratch,
            hook=hook,
        )
        g.layer_steps, g.wants_hidden = network.layer_steps, network.feeds_head
        scratch.suit(shape.rows, network.widest_block_row)
        self._logits = network.forward(g, ids)
        if network.state.layout.bits < 32:
            # An overflow spoils a logit, and so costs no read of its own.
            first = self._logits.row_range(0, 1).columns(0, 1)
            g.recording.add(first, network.state.overflow, 1.0, first)
        if shape.draws:
            self._drawn = g.draw(self._logits, self._inputs.last_rows(words))
        self._program = g.finish()
        self._held_back = g.held_back
        self.hidden_in, self.hidden_out = g.hidden_in, g.hidden_out
        self._advances: dict[tuple[int, int], Step] = {}
        ends = accumulate(shape.output_counts)
        self._outputs = [
            slice(end - n, end) for end, n in zip(ends, shape.output_counts, strict=True)
        ]

    def point_at(
        self, backend: Backend, pages: Sequence[Mapping[PageKey, int]], slots: list[int]
    ) -> None:
        """Give each span the addresses of its pages and of its slot, until further notice."""
        targets = self._tables.page_addresses
        tables = {
            w: np.zeros((each.rows, each.cols // 2), np.uint64) for w, each in targets.items()
        }
        for span, addresses in enumerate(pages):
            for (window, number), address in addresses.items():
                tables[window][span, number] = address
        for window, table in tables.items():
            backend.write(targets[window], table)
        backend.write(self._tables.slot_addresses, np.array(slots, np.uint64))

    def run(
        self,
        backend: Backend,
        starts: list[int],
        ids: list[int],
        draws: Sequence[DrawRequest],
        progress: Progress | None,
    ) -> None:
        """It may return before the work is done."""
        inputs = array("i", starts + ids)
        for request in draws:
            inputs.frombytes(request.packed())
        backend.write_bytes(self._inputs.buffer, 0, np.frombuffer(inputs, np.uint8))
        if progress and self.shape.phase is Phase.PREFILL:
            progress = _once_done(progress, backend)
        self._program.run(progress)

    def logits(self, backend: Backend) -> list[Floats]:
        """Those of each span, in the latest run."""
        logits = backend.read(self._logits)
        return [logits[rows] for rows in self._outputs]

    def drawn(self, backend: Backend) -> list[list[Drawn]]:
        """In place of each span's logits."""

        def fetch(index: int) -> Floats:
            row: Floats = backend.read(self._logits.row_range(index, 1))[0]
            return row

        results = backend.read(self._drawn).tolist()
        drawn = [Drawn(result, partial(fetch, index)) for index, result in enumerate(results)]
        return [drawn[rows] for rows in self._outputs]

    def advance(self, backend: Backend, span: int, kept: int) -> None:
        """Right after a VERIFY: move a span's recurrent state over its first `kept` rows."""
        if (span, kept) not in self._advances:
            recording = _native.Recording()
            slot = self._tables.slots(span, 1)
            for step in self._held_back:
                step.record(recording, span, kept, slot)
            self._advances[span, kept] = backend.compile(recording)
        self._advances[span, kept]()


def _once_done(progress: Progress, backend: Backend) -> Progress:
    """A GPU only queues its work, so a report and a chance to cancel would come far too early."""

    def report(fraction: float) -> None:
        backend.wait()
        progress(fraction)

    return report
