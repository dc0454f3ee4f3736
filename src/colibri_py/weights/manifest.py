"""All that a model needs of weights and of state, as data. It knows no file, bits or backend."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from colibri_py.runtime.handles import Cache, Recurrent, Weight
from colibri_py.runtime.moe_block import Elsewhere
from colibri_py.weights.experts import ExpertParts
from colibri_py.weights.matrices import Part, Precision


class Array(NamedTuple):
    """A tensor of the checkpoint that is read as floats.

    Attributes:
        leading: The tensor may have any shape, and only its first `shape[0]` values are read.
    """

    name: str
    shape: tuple[int, ...]
    leading: bool = False


class Formula(NamedTuple):
    """Values that are computed on loading. `compute` gets those of each input."""

    inputs: tuple[Array, ...]
    compute: Callable[..., NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Entry(Weight):
    """One weight of a model, and the handle by which its layer names it to `Graph`."""

    layer: int | None


@dataclass(frozen=True, eq=False)
class MatrixEntry(Entry):
    """The rows of `parts`, stacked. One with a `formula` is in no release, only in containers."""

    parts: tuple[Part, ...]
    precision: Precision
    formula: Formula | None = None


@dataclass(frozen=True, eq=False)
class TensorEntry(Entry):
    """A few values that are held as they are computed, such as a norm's weights."""

    formula: Formula


@dataclass(frozen=True, eq=False)
class ExpertsEntry(Entry):
    """A layer's routed experts, a row for each. `parts` names those of one when it is needed."""

    top_k: int
    parts: Callable[[int], ExpertParts]

    @property
    def count(self) -> int:
        return self.rows


@dataclass
class Manifest:
    """Stored files follow the order of these lists, so a family must not change it.

    Attributes:
        trunk: All weights but the routed experts.
        shared_experts: Those matrices of the trunk that are multiplied while experts load.
        caches: In the order of use, as are `recurrents`.
        apart: What a release holds besides, and how many times over.
        elsewhere: The experts that a cluster holds, which are then not among `experts`.
    """

    trunk: list[MatrixEntry | TensorEntry] = field(default_factory=list)
    experts: list[ExpertsEntry] = field(default_factory=list)
    shared_experts: list[MatrixEntry] = field(default_factory=list)
    caches: list[Cache] = field(default_factory=list)
    recurrents: list[Recurrent] = field(default_factory=list)
    apart: list[tuple["Manifest", int]] = field(default_factory=list)
    elsewhere: dict[ExpertsEntry, Elsewhere] = field(default_factory=dict)

    def tensors(self) -> list[TensorEntry]:
        return [entry for entry in self.trunk if isinstance(entry, TensorEntry)]

    def stored_parts(self) -> list[tuple[Part, MatrixEntry]]:
        """The trunk's matrices as a release has them."""
        stored = (e for e in self.trunk if isinstance(e, MatrixEntry) and not e.formula)
        return [(part, entry) for entry in stored for part in entry.parts]

    def arrays(self) -> dict[Array, Entry]:
        """Each with an entry that is computed from it."""
        formulas = ((entry.formula, entry) for entry in self.trunk if entry.formula)
        return {array: entry for formula, entry in formulas for array in formula.inputs}
