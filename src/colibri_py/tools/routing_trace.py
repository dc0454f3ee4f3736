"""Made-up routing with Kimi K3's locality, which routers of random weights do not have."""

from collections import defaultdict
from itertools import accumulate
from random import Random

import numpy as np

from colibri_py.runtime.graph import Graph
from colibri_py.runtime.hook import Hook
from colibri_py.runtime.tensor import Tensor

# Depths in a layer's order of last use, and the share of a token's experts that lie there. The
# shares follow the LRU hit rates published for Kimi K3 by the RTX 4090 fork of the C colibri.
_BANDS = (
    (range(0, 16), 0.33),
    (range(16, 48), 0.207),
    (range(48, 97), 0.11),
    (range(97, 200), 0.119),
    (range(200, 896), 0.234),
)


class RoutingTrace:
    """Draws each token's experts by how recently their layer used them.

    It has no lasting favourites, so it cannot tell whether counting uses would beat recency.
    With fewer experts than Kimi K3's, the depths that do not exist are left out.
    """

    def __init__(self, experts: int = 896, top_k: int = 16, seed: int = 0) -> None:
        self._top_k = top_k
        self._random = Random(seed)
        self._shares = [share for depths, share in _BANDS if depths.start < experts]
        self._bands = [range(d.start, min(d.stop, experts)) for d, _ in _BANDS[: len(self._shares)]]
        self._weights = [list(accumulate(1 / (d + 1) for d in depths)) for depths in self._bands]
        self._by_last_use: defaultdict[int, list[int]] = defaultdict(
            lambda: self._random.sample(range(experts), experts)
        )

    def route(self, layer: int) -> list[int]:
        """The experts of this layer's next token."""
        order = self._by_last_use[layer]
        depths = self._draw_depths()
        routed = [order.pop(depth) for depth in sorted(depths, reverse=True)]
        # Shuffled twice, so that neither an expert's last depth nor its next shows in its rank.
        order[:0] = self._random.sample(routed, len(routed))
        self._random.shuffle(routed)
        return routed

    def _draw_depths(self) -> set[int]:
        choices = self._random.choices
        depths: set[int] = set()
        while missing := self._top_k - len(depths):
            for band in choices(range(len(self._bands)), self._shares, k=missing):
                # A depth that is taken is drawn again within its band, which so keeps its share.
                while not depths.issuperset(self._bands[band]):
                    (depth,) = choices(self._bands[band], cum_weights=self._weights[band])
                    if depth not in depths:
                        depths.add(depth)
                        break
        return depths


class RouteByTrace(Hook):
    """The routers still run, so that they are timed, and their weights go to the trace's ids."""

    def __init__(self, trace: RoutingTrace) -> None:
        self._trace = trace
        self._layers: dict[str, int] = {}  # the number of each router, by the name of its ids

    def tensor(self, g: Graph, name: str, tensor: Tensor) -> Tensor:
        if name.endswith("expert_ids"):
            trace, backend = self._trace, g.backend
            layer = self._layers.setdefault(name, len(self._layers))

            def overrule(ids: Tensor) -> None:
                routes = [trace.route(layer) for _ in range(ids.rows)]
                backend.write(ids, np.array(routes, np.int32))

            g.pause(overrule, tensor)
        return tensor
