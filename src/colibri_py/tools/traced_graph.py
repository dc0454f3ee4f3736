"""A forward pass whose routers are overruled by a `RoutingTrace`."""

from typing import Any

import numpy as np

from colibri_py._native import Scoring
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.moe_block import Routing
from colibri_py.runtime.tensor import Tensor
from colibri_py.tools.routing_trace import RoutingTrace


class TracedGraph(Graph):
    """The routers still run, so that they are timed, and their weights go to the trace's ids."""

    def __init__(
        self, trace: RoutingTrace, backend: Backend, start: Tensor, **options: Any
    ) -> None:
        super().__init__(backend, start, **options)
        self._trace = trace
        self._backend = backend
        self._routers = 0

    def route(self, logits: Tensor, top_k: int, scoring: Scoring, **options: Any) -> Routing:
        routing = super().route(logits, top_k, scoring, **options)
        trace, backend, layer = self._trace, self._backend, self._routers
        ids = routing.ids.unowned()
        self._routers += 1

        def overrule() -> None:
            backend.write(ids, np.array([trace.route(layer) for _ in range(ids.rows)], np.int32))

        self._call_python(overrule)
        return routing
