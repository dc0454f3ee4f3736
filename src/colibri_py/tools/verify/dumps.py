"""Upstream's text dumps of a run: one layer's five vectors, and the inside of a KDA head."""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from colibri_py import ops
from colibri_py.engine.forward import Trace
from colibri_py.errors import InputError
from colibri_py.tools.verify.probe import Array, sigmoid

_LAYER_TENSORS = ("nrm_attn", "att", "nrm_mlp", "mlp", "hidden")
_KDA_PREFIX = "layer.0.kda."

_log = logging.getLogger(__name__)


class LayerDump:
    """Observes an engine, and writes the vectors of one layer at one position."""

    def __init__(self, layer: int, position: int, path: Path) -> None:
        self._layer = layer
        self._position = position
        self._path = path
        self._waiting = True

    def observe(self, first: int, trace: Trace) -> None:
        if not self._waiting:
            return
        if f"layer.{self._layer}.hidden" not in trace:
            last = sum(name.endswith(".hidden") for name in trace) - 1
            _log.warning("K3_VALIDATE_LAYER is %d, but layers run from 0 to %d", self._layer, last)
            self._waiting = False
        elif (row := self._position - first) < len(trace["logits"]):
            vectors = {name: trace[f"layer.{self._layer}.{name}"][row] for name in _LAYER_TENSORS}
            _write(self._path, _as_text(vectors), append=False)
            self._waiting = False

    def finish(self) -> None:
        if self._waiting:
            _log.warning("K3_VALIDATE_TOKEN is %d, but the run ended before it", self._position)


class KdaDump:
    """Observes an engine, and writes head 0 of layer 0 for the first token of each chunk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._written = False

    def observe(self, first: int, trace: Trace) -> None:
        arguments = {
            name.removeprefix(_KDA_PREFIX): values
            for name, values in trace.items()
            if name.startswith(_KDA_PREFIX)
        }
        if arguments:
            text = _as_text({"position": np.array([first]), **_inside_kda(arguments)})
            _write(self._path, text, append=self._written)
            self._written = True

    def finish(self) -> None:
        if not self._written:
            _log.warning("K3_DEBUG_OUT is set, but layer 0 of this model is not KDA")


def _inside_kda(step: Trace) -> dict[str, Array]:
    """The fused step keeps these to itself, so its stages are run again on what it read."""
    dim = step["state"].shape[1]
    convolved, _ = ops.kda_conv_silu(step["qkv"][:1], step["window"], step["taps"])
    q, k, v = convolved.reshape(3, -1)[:, :dim]
    q, k = ops.kda_l2_norm(q, k)
    logits = step["decay"][0, :dim].astype(np.float64) + step["decay_bias"][0, :dim]
    rate = np.exp(step["log_rate"][0, 0])
    if np.isfinite(step["log_floor"]).all():
        alpha = np.exp(step["log_floor"] * sigmoid(rate * logits))
    else:  # Kimi Linear
        alpha = np.exp(-rate * np.logaddexp(0, logits))
    beta = sigmoid(step["beta"][0, :1].astype(np.float64))
    output, _ = ops.kda_state([step["state"][:dim]], [[q]], [[k]], [[v]], [[alpha]], [beta])
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = output[0, 0] / (v * beta)
    inside = {"q": q, "k": k, "v": v, "alpha": alpha, "beta": beta}
    return inside | {"output": output[0, 0], "output/(v*beta)": ratio}


def _as_text(vectors: Mapping[str, Array]) -> str:
    lines = []
    for name, vector in vectors.items():
        lines.append(f"{name} {len(vector)}\n")
        lines += [f"  {index} {value:.16g}\n" for index, value in enumerate(vector.tolist())]
    return "".join(lines)


def _write(path: Path, text: str, *, append: bool) -> None:
    try:
        with path.open("a" if append else "w", encoding="ascii") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}") from None
