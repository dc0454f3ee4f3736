"""Which guesses at the next layer's experts are worth reading. This decides; it moves no bytes."""

from collections import defaultdict
from collections.abc import Container, Mapping

_MOST_READS = 8  # for one layer: the drive is idle only while attention runs
_BREAK_EVEN = 0.5  # a right guess saves at most one read's time, and a wrong one costs at most that
_LEAST_GAIN = 0.05  # reads saved a layer, which is about what running a router early costs
_SMOOTHING = 1 / 16  # the weight of the newest outcome in a running mean
_PROBE_PERIOD = 17  # layers; a prime, so that probes do not keep falling on the same ones


class PrefetchPolicy:
    """Measures how often each rank of the early router is right, and reads the ranks that pay.

    Guesses are given as `{rank: expert}`, best first, and leave out experts that are cached. They
    are scored whether or not they were read, so a rank that was dropped can come back, and a
    probe costs no read.
    """

    def __init__(self) -> None:
        self._accuracy: defaultdict[int, float] = defaultdict(lambda: _BREAK_EVEN)
        self._gain = 1.0  # right less wrong guesses a layer, among those chosen
        self._skipped = 0

    def should_guess(self) -> bool:
        """Whether to run the next layer's router now. Asked once for each layer."""
        self._skipped = 0 if self._gain >= _LEAST_GAIN else (self._skipped + 1) % _PROBE_PERIOD
        return self._skipped == 0

    def choose(self, guesses: Mapping[int, int]) -> list[int]:
        """The experts to read."""
        paying = [expert for rank, expert in guesses.items() if self._accuracy[rank] >= _BREAK_EVEN]
        return paying[:_MOST_READS]

    def score(self, guesses: Mapping[int, int], routed: Container[int]) -> None:
        """Learn from what the layer's router chose when its turn came."""
        gain = sum(1 if expert in routed else -1 for expert in self.choose(guesses))
        self._gain += _SMOOTHING * (gain - self._gain)
        for rank, expert in guesses.items():
            self._accuracy[rank] += _SMOOTHING * ((expert in routed) - self._accuracy[rank])
