"""Upstream's text dumps of a run: one layer's five vectors, and the inside of a KDA head."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from colibri_py import ops
from colibri_py._native import Slots
from colibri_py.errors import InputError
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.graph import Graph, KdaWeights
from colibri_py.runtime.tensor import Tensor
from colibri_py.tools.verify.probe import Array, sigmoid

_LAYER_TENSORS = ("nrm_attn", "att", "nrm_mlp", "mlp", "hidden")
_KDA_ARGUMENTS = ("qkv", "decay", "beta", "gate", *KdaWeights._fields)

_log = logging.getLogger(__name__)


class LayerDump:
    """Writes the vectors of one layer at one position."""

    def __init__(self, layer: int, position: int, path: Path) -> None:
        self._layer = layer
        self._position = position
        self._path = path
        self._layers = 0
        self._vectors: dict[str, Array] = {}

    def tensor(self, g: Graph, name: str, tensor: Tensor) -> None:
        layer, _, own_name = name.removeprefix("layer.").partition(".")
        if own_name in _LAYER_TENSORS:
            self._layers = max(self._layers, int(layer) + 1)
            if int(layer) == self._layer:
                g.pause(partial(self._note, g.backend, g.first_position(), own_name), tensor)

    def finish(self) -> None:
        if not 0 <= self._layer < self._layers:
            last = self._layers - 1
            _log.warning("K3_VALIDATE_LAYER is %d, but layers run from 0 to %d", self._layer, last)
        elif not self._vectors:
            _log.warning("K3_VALIDATE_TOKEN is %d, but the run ended before it", self._position)

    def _note(self, backend: Backend, first: Callable[[], int], name: str, tensor: Tensor) -> None:
        if 0 <= (row := self._position - first()) < tensor.rows:
            self._vectors[name] = backend.read(tensor.row_range(row, 1))[0]
            if name == _LAYER_TENSORS[-1]:
                _write(self._path, _as_text(self._vectors), append=False)


class KdaDump:
    """Writes head 0 of layer 0 for the first token of each chunk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._written = False
        self._step_is_next = False

    def tensor(self, g: Graph, name: str, tensor: Tensor) -> None:
        self._step_is_next = name == "layer.0.nrm_attn"

    def before_step(self, g: Graph, arguments: Sequence[Any]) -> None:
        if self._step_is_next:
            self._step_is_next = False
            step = dict(zip(_KDA_ARGUMENTS, arguments, strict=False))
            for name in _KDA_ARGUMENTS[:4]:
                step[name] = step[name].row_range(0, 1).unowned()
            place = arguments[len(_KDA_ARGUMENTS) :][:3]
            g.pause(partial(self._note, g.backend, g.first_position(), step, *place))

    def finish(self) -> None:
        if not self._written:
            _log.warning("K3_DEBUG_OUT is set, but layer 0 of this model is not KDA")

    def _note(
        self,
        backend: Backend,
        first: Callable[[], int],
        step: dict[str, Any],
        slots: Slots,
        window_offset: int,
        state_offset: int,
    ) -> None:
        address = int(
            backend.read_bytes(slots.table.buffer, slots.table.offset, 8).view(np.uint64)[0]
        )
        slab = next(each for each in slots.storage if 0 <= address - each.address < each.size)
        taps, dim, start = step["taps"], step["norm_weight"].cols, address - slab.address
        step = step | {
            "window": Tensor(slab, start + window_offset, taps.rows - 1, taps.cols, taps.cols),
            "state": Tensor(slab, start + state_offset, dim, dim, dim),  # of the first head
        }
        values = {
            name: backend.read(value) if isinstance(value, Tensor) else np.array(value, np.float32)
            for name, value in step.items()
        }
        text = _as_text({"position": np.array([first()]), **_inside_kda(values)})
        _write(self._path, text, append=self._written)
        self._written = True


def _inside_kda(step: Mapping[str, Array]) -> dict[str, Array]:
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
