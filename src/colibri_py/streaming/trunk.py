"""Where the trunk's matrices are kept: in memory, unless their layer does not fit."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import count

from colibri_py._native import Buffer, Reader, Transfer
from colibri_py.runtime.backend import Backend, Step, round_up
from colibri_py.weights.loading import Loading
from colibri_py.weights.trunk import Seat

_ALIGNMENT = 256


def padded(size: int) -> int:
    """The room that a matrix takes in a streamed layer."""
    return round_up(size, _ALIGNMENT)


def buffer_sizes(layer_bytes: Sequence[int], buffers: int) -> list[int]:
    """The buffers that streamed layers of these sizes take turns in."""
    return [max(layer_bytes[turn::buffers]) for turn in range(min(buffers, len(layer_bytes)))]


class _LayerReads(Loading):
    """Keeps a layer's reads, to be made again for every pass."""

    def __init__(self) -> None:
        super().__init__()
        self.transfers: list[Transfer] = []
        self.used_bytes = 0

    def read(self, transfers: Iterable[Transfer]) -> None:
        self.transfers += transfers


class TrunkStreamer:
    """Brings each streamed layer into a shared buffer while the layer before it runs.

    Args:
        layer_bytes: The size of each streamed layer, by its index, in order.
        buffers: How many they take turns in. With one, nothing overlaps.
        in_host: The layers that come from the host's memory to a discrete card, and not from disk.
    """

    def __init__(
        self,
        backend: Backend,
        reader: Reader,
        layer_bytes: dict[int, int],
        buffers: int,
        in_host: Collection[int],
    ) -> None:
        self._backend = backend
        self._reader = reader
        self._order = list(layer_bytes)
        sizes = buffer_sizes([*layer_bytes.values()], buffers)
        self._buffers = [backend.buffer(size) for size in sizes]
        self._homes = {layer: backend.pinned_buffer(layer_bytes[layer]) for layer in in_host}
        self._uploaders = [backend.uploader() for _ in self._buffers] if in_host else []
        self._layers: defaultdict[int, _LayerReads] = defaultdict(_LayerReads)
        self._tickets = count()
        self._holding: dict[int, int] = {}  # by buffer: the layer that is in it or on its way
        self._unfinished: dict[int, int] = {}  # by ticket: the layer

    def __contains__(self, layer: int) -> bool:
        return layer in self._order

    def owns(self, buffer: Buffer) -> bool:
        return any(buffer is own for own in self._buffers)

    def place(self, layer: int, size: int, loading: Loading) -> Seat:
        """Room for one of a layer's matrices. `loading` fills it if it is filled only once."""
        reads = self._layers[layer]
        offset = reads.used_bytes
        reads.used_bytes += padded(size)
        home = self._homes.get(layer)
        return Seat(self._buffers[self._buffer_of(layer)], offset, loading if home else reads, home)

    def layer_steps(self) -> dict[int, Step]:
        """What must run before each layer. The first layer starts the reading off."""
        return {layer: partial(self._enter, layer) for layer in (0, *self._order)}

    def disk_bytes(self) -> int:
        return self._reader.counters()["disk_bytes"]

    def abandon(self) -> None:
        """Give up a pass that an error or Ctrl-C left half done."""
        self._reader.cancel()
        self._holding.clear()
        self._unfinished.clear()
        for uploader in self._uploaders:
            uploader.join()

    def _enter(self, layer: int) -> None:
        self._backend.wait()  # a GPU may still be reading the buffer that is filled next
        if layer not in self:
            self._start(self._order[0])
            return
        self._start(layer)
        following = self._order[(self._order.index(layer) + 1) % len(self._order)]
        if self._buffer_of(following) != self._buffer_of(layer):
            self._start(following)
        self._await(layer)

    def _start(self, layer: int) -> None:
        buffer = self._buffer_of(layer)
        if self._holding.get(buffer) == layer:
            return
        if buffer in self._holding:  # read ahead for a pass that has not come
            self._await(self._holding[buffer])
            self._backend.wait()
        self._holding[buffer] = layer
        if home := self._homes.get(layer):
            self._uploaders[buffer].start(home, 0, self._buffers[buffer], 0, home.size)
        for transfer in self._layers[layer].transfers:
            ticket = next(self._tickets)
            self._unfinished[ticket] = layer
            self._reader.submit(ticket, [transfer])

    def _await(self, layer: int) -> None:
        if layer in self._homes:
            self._uploaders[self._buffer_of(layer)].join()
        while layer in self._unfinished.values():
            for ticket in self._reader.collect():
                del self._unfinished[ticket]

    def _buffer_of(self, layer: int) -> int:
        return self._order.index(layer) % len(self._buffers)
