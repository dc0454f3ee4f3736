"""Rotary positions, and the ways of stretching them over a longer context."""

import math
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from colibri_py.nn.config import ModelConfig
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.rotary import as_turns, rope_radians
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import (
    EMPTY_IS_ABSENT,
    Positions,
    Positive,
    Section,
    only,
    spelled,
)

_SCALED = "linear", "llama3", "yarn"
_NEEDED = {"linear": ["factor"], "llama3": ["factor", "low_freq_factor", "high_freq_factor"]}


class _Unscaled(Section):
    """It turns the whole head in these families, whatever partial_rotary_factor is."""

    rope_type: Annotated[
        str, spelled("rope_type", "type"), only("default", reason="scaled RoPE is not supported")
    ] = "default"
    rope_theta: Positive | None = None

    @classmethod
    def prepare(cls, values: dict[str, Any]) -> dict[str, Any]:
        if any(isinstance(value, dict) for value in values.values()):
            raise ValueError("RoPE by the kind of layer is not supported")
        return values


class _Scalable(_Unscaled):
    rope_type: Annotated[
        str,
        spelled("rope_type", "type"),
        only("default", *_SCALED, reason=f"only {', '.join(_SCALED)} scaling are supported"),
    ] = "default"
    factor: Positive | None = None
    original_max_position_embeddings: Positions | None = None
    partial_rotary_factor: float | None = None
    # Llama 3's
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    # YaRN's
    beta_fast: Annotated[Positive | None, EMPTY_IS_ABSENT] = None
    beta_slow: Annotated[Positive | None, EMPTY_IS_ABSENT] = None
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: Annotated[Positive | None, EMPTY_IS_ABSENT] = None
    mscale_all_dim: Annotated[Positive | None, EMPTY_IS_ABSENT] = None


class RopeConfig(ModelConfig):
    rope_theta: Positive = 10000.0
    rope_parameters: Annotated[_Unscaled | None, EMPTY_IS_ABSENT] = None
    # The older name of rope_parameters, which replaces it if both are given.
    rope_scaling: Annotated[_Unscaled | None, EMPTY_IS_ABSENT] = None

    @property
    def theta(self) -> float:
        section = self.rope_scaling or self.rope_parameters
        return section.rope_theta if section and section.rope_theta else self.rope_theta

    def radians(self, dim: int) -> NDArray[np.float64]:
        """How far each pair of a head turns from one position to the next."""
        return rope_radians(dim, self.theta)


class ScaledRopeConfig(RopeConfig):
    """A scaling slows the pairs down by its factor: all of them, or only the slow ones."""

    turns_part: ClassVar[bool] = False  # of each head, as partial_rotary_factor says

    rope_parameters: Annotated[_Scalable | None, EMPTY_IS_ABSENT] = None
    rope_scaling: Annotated[_Scalable | None, EMPTY_IS_ABSENT] = None
    partial_rotary_factor: float = 1.0
    original_max_position_embeddings: Positions | None = None

    @property
    def context_limit(self) -> int | None:
        """People turn YaRN on by adding its section, and leave the positions as they were."""
        stated = self.max_position_embeddings
        section = self._section
        if stated and section.rope_type == "yarn" and section.original_max_position_embeddings:
            return max(stated, int(min(self._factor * self._trained_length, 2**31 - 1)))
        return stated

    @property
    def lengthening(self) -> float:
        """By how much YaRN scales what it turns, of queries and keys alike."""
        section = self._section
        if section.rope_type != "yarn":
            return 1.0
        growth = 0.1 * math.log(max(self._factor, 1))
        length = 1 + growth
        if section.mscale and section.mscale_all_dim:
            length = (1 + growth * section.mscale) / (1 + growth * section.mscale_all_dim)
        return min(section.attention_factor or length, 1e18)

    def rotary_dim(self, head_dim: int) -> int:
        """The first so many columns of a head are turned."""
        key, share = "partial_rotary_factor", self.partial_rotary_factor
        if self._section.partial_rotary_factor is not None:
            key, share = f"{self._section_name}.{key}", self._section.partial_rotary_factor
        if self.turns_part:
            if not 0 < share <= 1 or int(head_dim * share) not in range(2, head_dim + 1, 2):
                raise self.refuse(key, f"it must leave whole pairs of a head of {head_dim}")
            return int(head_dim * share)
        if share != 1 and self._section.rope_type != "default":
            raise self.refuse(key, "scaled RoPE must turn the whole head")
        return head_dim

    def radians(self, dim: int) -> NDArray[np.float64]:
        section, plain = self._section, super().radians(dim)
        if section.rope_type == "default":
            return plain
        self._check_scaling()
        slowed: NDArray[np.float64] = np.ones_like(plain)  # of each pair, from 0 to 1
        if section.rope_type == "llama3":
            assert section.low_freq_factor and section.high_freq_factor
            turns = self._trained_length * plain / math.tau
            slowed = np.interp(turns, [section.low_freq_factor, section.high_freq_factor], [1, 0])
        elif section.rope_type == "yarn":
            first = self._pair_that_turns(section.beta_fast or 32, dim)
            last = self._pair_that_turns(section.beta_slow or 1, dim)
            if section.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, dim - 1)
            slowed = np.clip((np.arange(plain.size) - first) / (last - first or 1e-3), 0, 1)
        return plain * (1 - slowed + slowed / self._factor)

    @property
    def _section(self) -> _Scalable:
        return self.rope_scaling or self.rope_parameters or _Scalable.model_construct()

    @property
    def _section_name(self) -> str:
        return "rope_scaling" if self.rope_scaling else "rope_parameters"

    @property
    def _trained_length(self) -> int:
        own = self._section.original_max_position_embeddings
        return self.original_max_position_embeddings or own or self.max_position_embeddings or 1

    @property
    def _factor(self) -> float:
        return self._section.factor or (self.max_position_embeddings or 1) / self._trained_length

    def _pair_that_turns(self, times: float, dim: int) -> float:
        """Over the trained length."""
        slowness = math.log(self._trained_length / math.tau) - math.log(times)
        return dim / 2 * slowness / math.log(self.theta)

    def _check_scaling(self) -> None:
        section, name = self._section, self._section_name
        for key in _NEEDED.get(section.rope_type, ()):
            if getattr(section, key) is None:
                raise self.refuse(f"{name}.{key}", f"{section.rope_type} scaling needs it")
        if section.rope_type == "llama3" and not (section.low_freq_factor or 0) < (
            section.high_freq_factor or 0
        ):
            raise self.refuse(f"{name}.high_freq_factor", "it must be above low_freq_factor")
        if self.theta <= 1:
            raise self.refuse("rope_theta", "scaled RoPE needs more than 1")


class Rope:
    """Rotary positions for heads of `dim` columns."""

    def __init__(
        self, config: RopeConfig, weights: Weights, dim: int, *, interleaved: bool = False
    ) -> None:
        config.radians(2)  # which refuses a bad scaling before anything is loaded
        self.dim = dim
        self._frequencies = weights.tensor(1, dim, lambda: as_turns(config.radians(dim)))
        self._interleaved = interleaved

    def __call__(
        self, g: Graph, x: Tensor, rows_per_position: int = 1, out: Tensor | None = None
    ) -> Tensor:
        return g.rope(
            x,
            self._frequencies,
            rows_per_position=rows_per_position,
            interleaved=self._interleaved,
            out=out,
        )
