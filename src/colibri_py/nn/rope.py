"""Rotary positions, and the ways of stretching them over a longer context."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from colibri_py.errors import CheckpointError
from colibri_py.nn.config import ModelConfig
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.rotary import as_turns, rope_radians
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.config import wrong_value
from colibri_py.weights.config_schema import (
    EMPTY_IS_ABSENT,
    Positions,
    Positive,
    Section,
    only,
    spelled,
)
from colibri_py.weights.manifest import Array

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


class _Proportional(_Scalable):
    """Proportional RoPE pairs the halves of a whole head, and turns only its first pairs."""

    rope_type: Annotated[
        str,
        spelled("rope_type", "type"),
        only(
            "default",
            "proportional",
            *_SCALED,
            reason=f"only proportional, {', '.join(_SCALED)} scaling are supported",
        ),
    ] = "default"
    # transformers overlooks this key in a kind's section, so what a model was trained with is open.
    truncate: Annotated[bool, only(True, reason="YaRN by the kind of layer always truncates")] = (
        True
    )


class _ByKind(Section):
    sliding_attention: _Proportional | None = None
    full_attention: _Proportional | None = None


@dataclass(frozen=True)
class Rotation:
    """A section of the config, and what it takes from the keys around it.

    A scaling slows the pairs down by its factor: all of them, or only the slow ones.

    Attributes:
        share: Its partial_rotary_factor.
        refuse: Makes the error about one of its keys.
    """

    section: _Scalable
    theta: float
    share: float
    trained_length: int
    longest: int
    refuse: Callable[[str, str], CheckpointError]

    @property
    def factor(self) -> float:
        return self.section.factor or self.longest / self.trained_length

    @property
    def lengthening(self) -> float:
        """By how much YaRN scales what it turns, of queries and keys alike."""
        section = self.section
        if section.rope_type != "yarn":
            return 1.0
        growth = 0.1 * math.log(max(self.factor, 1))
        length = 1 + growth
        if section.mscale and section.mscale_all_dim:
            length = (1 + growth * section.mscale) / (1 + growth * section.mscale_all_dim)
        return min(section.attention_factor or length, 1e18)

    def require_whole_heads(self) -> None:
        if self.share != 1 and self.section.rope_type in _SCALED:
            raise self.refuse("partial_rotary_factor", "scaled RoPE must turn the whole head")

    def radians(self, dim: int) -> NDArray[np.float64]:
        section, plain = self.section, rope_radians(dim, self.theta)
        if section.rope_type == "default":
            return plain
        if section.rope_type == "proportional":
            if not 0 <= self.share <= 1:
                raise self.refuse("partial_rotary_factor", "need a number from 0 to 1")
            plain[int(self.share * dim // 2) :] = 0
            return plain / (section.factor or 1)
        self._check_scaling()
        slowed: NDArray[np.float64] = np.ones_like(plain)  # of each pair, from 0 to 1
        if section.rope_type == "llama3":
            assert section.low_freq_factor and section.high_freq_factor
            turns = self.trained_length * plain / math.tau
            slowed = np.interp(turns, [section.low_freq_factor, section.high_freq_factor], [1, 0])
        elif section.rope_type == "yarn":
            first = self._pair_that_turns(section.beta_fast or 32, dim)
            last = self._pair_that_turns(section.beta_slow or 1, dim)
            if section.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, dim - 1)
            slowed = np.clip((np.arange(plain.size) - first) / (last - first or 1e-3), 0, 1)
        return plain * (1 - slowed + slowed / self.factor)

    def _pair_that_turns(self, times: float, dim: int) -> float:
        """Over the trained length."""
        slowness = math.log(self.trained_length / math.tau) - math.log(times)
        return dim / 2 * slowness / math.log(self.theta)

    def _check_scaling(self) -> None:
        section = self.section
        for key in _NEEDED.get(section.rope_type, ()):
            if getattr(section, key) is None:
                raise self.refuse(key, f"{section.rope_type} scaling needs it")
        if section.rope_type == "llama3" and not (section.low_freq_factor or 0) < (
            section.high_freq_factor or 0
        ):
            raise self.refuse("high_freq_factor", "it must be above low_freq_factor")
        if self.theta <= 1:
            raise self.refuse("rope_theta", "scaled RoPE needs more than 1")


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
    turns_part: ClassVar[bool] = False  # of each head, as partial_rotary_factor says

    rope_parameters: Annotated[_Scalable | None, EMPTY_IS_ABSENT] = None
    rope_scaling: Annotated[_Scalable | None, EMPTY_IS_ABSENT] = None
    partial_rotary_factor: float = 1.0
    original_max_position_embeddings: Positions | None = None

    @property
    def context_limit(self) -> int | None:
        """People turn YaRN on by adding its section, and leave the positions as they were."""
        stated, rotation = self.max_position_embeddings, self._rotation
        section = rotation.section
        if stated and section.rope_type == "yarn" and section.original_max_position_embeddings:
            return max(stated, int(min(rotation.factor * rotation.trained_length, 2**31 - 1)))
        return stated

    @property
    def lengthening(self) -> float:
        return self._rotation.lengthening

    def rotary_dim(self, head_dim: int) -> int:
        """The first so many columns of a head are turned."""
        rotation = self._rotation
        if not self.turns_part:
            rotation.require_whole_heads()
            return head_dim
        share = rotation.share
        if not 0 < share <= 1 or int(head_dim * share) not in range(2, head_dim + 1, 2):
            reason = f"it must leave whole pairs of a head of {head_dim}"
            raise rotation.refuse("partial_rotary_factor", reason)
        return int(head_dim * share)

    def radians(self, dim: int) -> NDArray[np.float64]:
        return self._rotation.radians(dim)

    @property
    def _rotation(self) -> Rotation:
        name = "rope_scaling" if self.rope_scaling else "rope_parameters"
        section = self.rope_scaling or self.rope_parameters or _Scalable.model_construct()
        return _rotation(self, name, section, self.original_max_position_embeddings)


class RopeByKindConfig(ModelConfig):
    """For a family whose sliding and full layers each have a section of their own."""

    rope_parameters: Annotated[_ByKind, spelled("rope_scaling", "rope_parameters")]
    # These two stand in for what a section leaves out.
    rope_theta: Positive | None = None
    partial_rotary_factor: float = 1.0

    def rotation(self, kind: str) -> Rotation:
        name = "rope_scaling" if self._file.has("rope_scaling") else "rope_parameters"
        if (section := getattr(self.rope_parameters, kind)) is None:
            raise wrong_value(self._file.path, f"{name}.{kind}", None, "the model needs it")
        rotation = _rotation(self, f"{name}.{kind}", section)
        rotation.require_whole_heads()
        return rotation


def _rotation(
    config: ScaledRopeConfig | RopeByKindConfig,
    name: str,
    section: _Scalable,
    trained_length: int | None = None,
) -> Rotation:
    def refuse(key: str, reason: str) -> CheckpointError:
        value = getattr(section, key)
        if value is None and getattr(config, key, None) is not None:
            return config.refuse(key, reason)
        return wrong_value(config._file.path, f"{name}.{key}", value, reason)

    if (theta := section.rope_theta or config.rope_theta) is None:
        raise refuse("rope_theta", "the model needs it")
    if (share := section.partial_rotary_factor) is None:
        share = config.partial_rotary_factor
    longest = config.max_position_embeddings or 1
    trained_length = trained_length or section.original_max_position_embeddings or longest
    return Rotation(section, theta, share, trained_length, longest, refuse)


class Rope:
    """Rotary positions for heads of `dim` columns. The tensor `divisors` slows each pair down."""

    def __init__(
        self,
        config: RopeConfig | Rotation,
        weights: Weights,
        dim: int,
        *,
        interleaved: bool = False,
        divisors: str | None = None,
    ) -> None:
        config.radians(2)  # which refuses a bad scaling before anything is loaded
        self.dim = dim

        def frequencies(slowing: NDArray[np.float32] | float = 1.0) -> NDArray[Any]:
            if np.min(slowing) <= 0:
                raise CheckpointError("the model's rope_freqs has a divisor that is not positive")
            return as_turns(config.radians(dim) / slowing)

        stored = [Array(divisors, (dim // 2,))] if divisors else []
        self._frequencies = weights.tensor(1, dim, frequencies, *stored)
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
