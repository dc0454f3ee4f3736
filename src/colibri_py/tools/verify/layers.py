"""The two probes of a comparison: one records the reference's tensors, the other checks them.

After each check the run goes on with the reference's values. So every tensor is computed from the
same inputs on both sides, and its error is that of the few kernels just before it.
"""

from typing import IO

import numpy as np

from colibri_py.selfcheck.difference import Check, Difference
from colibri_py.selfcheck.tolerance import IN_FLOAT32, Tolerance
from colibri_py.tools.verify.probe import Array, Choice


class Recorder:
    """Writes to a file, since a token of Kimi K3 has 13 MB of these tensors."""

    def __init__(self, tape: IO[bytes]) -> None:
        self._tape = tape

    def tensor(self, name: str, values: Array) -> Array:
        np.save(self._tape, values)
        return values

    def choice(self, prefix: str, choice: Choice, scores: Array) -> Choice:
        for values in choice:
            np.save(self._tape, values)
        return choice


class Checker:
    """Reads what a `Recorder` wrote for the same tokens.

    Attributes:
        flipped_routes: How often a token's experts, or their order, differed.
    """

    def __init__(self, tape: IO[bytes], tolerance: Tolerance) -> None:
        self.flipped_routes = 0
        self._tape = tape
        self._differences: dict[str, Difference] = {}
        # The other tensors are sums, blends and norms, which are float32 in any arithmetic.
        self._tolerances = {
            "att": tolerance.sublayer,
            "mlp": tolerance.sublayer,
            "router": tolerance.two_products,
            "logits": tolerance.two_products,
        }

    def tensor(self, name: str, values: Array) -> Array:
        expected: Array = np.load(self._tape)
        self._compare(name, values, expected)
        return expected

    def choice(self, prefix: str, choice: Choice, scores: Array) -> Choice:
        """Choices are compared by their scores, so that experts in a near-tie may swap."""
        expected = Choice(np.load(self._tape), np.load(self._tape))
        self._compare(
            f"{prefix}expert_scores", _scores_of(choice, scores), _scores_of(expected, scores)
        )
        same = (choice.ids == expected.ids).all(axis=1, keepdims=True)
        self.flipped_routes += int(np.count_nonzero(~same))
        comparable = np.where(same, choice.weights, expected.weights)
        self._compare(f"{prefix}expert_weights", comparable, expected.weights)
        return expected

    def checks(self) -> list[Check]:
        """In the order of the forward pass."""
        return [difference.check() for difference in self._differences.values()]

    def _compare(self, name: str, actual: Array, expected: Array) -> None:
        if name not in self._differences:
            tolerance = self._tolerances.get(name.rpartition(".")[2], IN_FLOAT32.sublayer)
            self._differences[name] = Difference(name, tolerance)
        self._differences[name].add(actual, expected)


def _scores_of(choice: Choice, scores: Array) -> Array:
    """NaN for an id that is no expert's."""
    valid = (choice.ids >= 0) & (choice.ids < scores.shape[1])
    return np.where(valid, np.take_along_axis(scores, choice.ids * valid, axis=1), np.nan)
