"""What drafted rows add to the time of a pass. This is told the times, and reads no clock."""

import math
from dataclasses import dataclass

# Rows share experts, and kernels gain from more of them, so each costs less than the one before.
_POWER = 0.85
_NEW_WEIGHT = 0.2  # of a measurement, once there are a few
_MOST_OUTLIER = 2  # times the estimate: more than that is a hiccup of the machine
# A measured cost shrinks as it ages, so that its length is tried again. It halves in the time of
# so many passes of its own length, so the tries take a small share of the time however dear.
_HALF_LIFE = 400
_STALE_AGE = 100  # at which a fresh measurement of twice or half the rows says as much


@dataclass
class _Mean:
    value: float
    count: int = 1
    measured_at: float = 0

    def add(self, sample: float) -> None:
        self.count += 1
        self.value += (sample - self.value) * max(_NEW_WEIGHT, 1 / self.count)


class Costs:
    """For passes of about one kind. `row_cost` is a guess at the first drafted row's.

    Costs are in plain passes, which have no drafted rows.
    """

    def __init__(self, row_cost: float) -> None:
        self._guess = _Mean(row_cost)
        self._plain_s: _Mean | None = None
        self._row_costs: dict[int, _Mean] = {}  # as it follows from passes with so many rows
        self._now = 0.0  # the cost of all passes so far

    @property
    def pass_s(self) -> float | None:
        return self._plain_s.value if self._plain_s else None

    def of(self, rows: int) -> float:
        """A pass with so many drafted rows, going by the nearest number that was measured."""
        known = self._row_costs.get(self._nearest(rows), self._guess)
        return float(1 + known.value * rows**_POWER * 0.5 ** (self._age(known, rows) / _HALF_LIFE))

    @property
    def most_to_try(self) -> int:
        """Rows. They grow in steps, since a guess far from any measurement may be very wrong."""
        return 2 * max(self._row_costs, default=1) + 1

    def record(self, rows: int, seconds: float) -> None:
        if self._plain_s is None:
            self._plain_s = None if rows else _Mean(seconds)
            return
        expected = self.of(rows) if rows else 1
        cost = min(seconds / self._plain_s.value, _MOST_OUTLIER * expected)
        self._now += cost
        if not rows:
            return self._plain_s.add(cost * self._plain_s.value)
        row_cost = max(0, cost - 1) / rows**_POWER
        known = self._row_costs.get(rows)
        if known and self._age(known, rows) < _STALE_AGE:
            known.add(row_cost)
            known.measured_at = self._now
        else:
            self._row_costs[rows] = _Mean(row_cost, measured_at=self._now)

    def _age(self, known: _Mean, rows: int) -> float:
        """In passes with so many rows."""
        return float((self._now - known.measured_at) / (1 + known.value * rows**_POWER))

    def _nearest(self, rows: int) -> int:
        def distance(measured: int) -> float:
            age = self._age(self._row_costs[measured], measured)
            return abs(math.log2(measured / rows)) + age / _STALE_AGE

        return min(self._row_costs, key=distance, default=0)
