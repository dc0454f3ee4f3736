"""What a MoE block is recorded from, and how its experts are asked for while it runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from colibri_py import _native
from colibri_py._native import Activation, ExpertLayout, Lot, Matrix, Scoring
from colibri_py.runtime.backend import Backend, Step
from colibri_py.runtime.handles import Weight
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.tensor import Tensor


class Routing(NamedTuple):
    ids: Tensor  # [rows, top_k] int32
    weights: Tensor  # [rows, top_k]
    shared_weights: Tensor | None = None  # [rows, shared]


class Router(NamedTuple):
    """All that decides which experts a layer picks."""

    matrix: Matrix | Weight
    top_k: int
    scoring: Scoring
    bias: Tensor | Weight | None = None  # counts in the choice alone
    logit_bias: Tensor | Weight | None = None
    shared: int = 0  # the matrix's last rows, which weigh experts that every token takes


class EarlyRouter(NamedTuple):
    """The next layer's router on this layer's input. It runs only if the supply asks."""

    run: Step
    ids: Tensor  # [rows, top_k] int32, best first

    def guesses(self, backend: Backend) -> list[int]:
        """Once it has run: the distinct experts, with every row's best before any second best."""
        return list(dict.fromkeys(backend.read(self.ids, np.int32).T.ravel().tolist()))


class ExpertSupply(Protocol):
    """Brings one layer's experts into memory, and writes their addresses into its table."""

    def request(self, ids: Tensor, phase: Phase, early_router: EarlyRouter | None) -> None:
        """Start on the missing experts, and list those that are in memory already."""

    def deliver(self, late: "LateExperts") -> None:
        """Have the missing experts computed as they arrive."""


class Experts(NamedTuple):
    """One layer's routed experts."""

    layout: ExpertLayout
    table: Tensor  # [1, 2 * experts]: each one's 64-bit address, or 0
    storage: Sequence[_native.Buffer]  # what those addresses may point into
    supply: ExpertSupply | None  # None if all are always in memory


@dataclass(frozen=True)
class MoeBlock:
    """Routed experts under way. Holding `x` keeps it intact for those that arrive late."""

    x: Tensor
    routing: Routing
    experts: Experts
    activation: Activation
    outputs: Tensor
    biases: Tensor | None = None  # [experts, 2 * hidden + out]

    def arguments(self, lot: Lot) -> tuple[Any, ...]:
        """Those of the native `moe_block_begin`."""
        layout, table, storage, _ = self.experts
        experts = table, storage, layout, self.activation, self.biases
        return self.x, self.routing.ids, *experts, self.outputs, lot

    def unowned(self) -> "MoeBlock":
        """As `Tensor.unowned`."""
        routing = Routing(self.routing.ids.unowned(), self.routing.weights.unowned())
        return replace(self, x=self.x.unowned(), routing=routing, outputs=self.outputs.unowned())


class LateExperts(NamedTuple):
    block: MoeBlock
    compute: Step  # the experts that its table lists at the time


class Owners(Protocol):
    """Other processes, which compute one layer's experts at a time."""

    shares_with_cpu: bool  # those with a discrete card may, though the two round differently

    def send(self, backend: Backend, block: "SentBlock") -> None:
        """Start on the block, and return at once."""

    def receive(self, backend: Backend, outputs: Tensor) -> None:
        """Wait for the output of each expert that each row chose."""

    def abandon(self) -> None:
        """Give up a layer that an error or Ctrl-C left half done."""

    def counters(self) -> dict[str, int]: ...


class Elsewhere(NamedTuple):
    """One layer's routed experts, in place of `Experts`."""

    owners: Owners
    layer: int  # among those with experts
    width: int  # of an expert's output


class SentBlock(NamedTuple):
    """As `MoeBlock`, for experts that are elsewhere."""

    x: Tensor
    routing: Routing
    experts: Elsewhere
    activation: Activation
    biases: Tensor | None
    early_router: EarlyRouter | None
    phase: Phase
    steady: bool
