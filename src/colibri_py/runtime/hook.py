"""Looking inside a pass, without the model knowing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from colibri_py.runtime.backend import Step
    from colibri_py.runtime.graph import Graph
    from colibri_py.runtime.tensor import Tensor


class Hook:
    """Is told of each operation and each named tensor as a pass is recorded.

    Nothing has been computed by then. To see or change values, add a step with `Graph.pause`.
    This class itself changes nothing.
    """

    def operation(self, g: Graph, name: str, arguments: Sequence[Any]) -> None:
        """Must record the operation. `name` is a method of the native `Recording`."""
        getattr(g.recording, name)(*arguments)

    def tensor(self, g: Graph, name: str, tensor: Tensor) -> Tensor:
        """The pass goes on with what this returns. Inside a layer, `name` is "layer.N.NAME"."""
        return tensor

    def streaming(self, step: Step) -> Step:
        """What to run in place of a step that waits for weights."""
        return step
