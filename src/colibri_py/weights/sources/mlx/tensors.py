"""Read MLX's matrices where they lie, and undo what mlx-lm did to small tensors."""

from itertools import count, takewhile
from math import prod

from colibri_py._native import MatrixLayout
from colibri_py.errors import CheckpointError
from colibri_py.weights.matrices import FLOAT_FORMATS, Extent, Part, StoredMatrix, Tensors
from colibri_py.weights.sources.mlx.names import Place, array_place
from colibri_py.weights.sources.mlx.quantization import Scheme
from colibri_py.weights.sources.safetensors import StoredTensor
from colibri_py.weights.sources.shards import require_floats

CODES_DTYPE = "U32"
_WORD_BITS = 32
_BYTE_SCALED_MODES = {(4, 32): "mxfp4", (4, 16): "nvfp4", (8, 32): "mxfp8"}  # by bits and group
_RAISED_NORMS = (
    *(f".{name}_layernorm.weight" for name in ("input", "post_attention")),
    *(".q_norm.weight", ".k_norm.weight", "model.norm.weight"),
)


def mlx_matrix(tensors: Tensors, place: Place, part: Part) -> StoredMatrix:
    weight = tensors.tensor(f"{place.name}.weight")
    rows = prod(weight.shape[:-1])
    if place.pieces:
        fits = len(weight.shape) > 1 and rows == place.pieces * part.rows
    else:
        fits = weight.shape[1:-1] == (part.rows,) and place.number < weight.shape[0]
    if not fits:
        raise _misshapen(weight, place, part)
    if weight.dtype == CODES_DTYPE:
        whole = _quantized(tensors, weight, place, part)
    else:
        require_floats(weight)
        if weight.shape[-1] != part.cols:
            raise _misshapen(weight, place, part)
        layout = MatrixLayout.packed(FLOAT_FORMATS[weight.dtype], rows, part.cols)
        whole = StoredMatrix(weight.name, layout, _whole(weight), None)
    return whole.rows(place.number * part.rows, part.rows)


def _quantized(tensors: Tensors, codes: StoredTensor, place: Place, part: Part) -> StoredMatrix:
    """The widths of the codes and the scales give the bits and the group."""
    scales = tensors.tensor(f"{place.name}.scales")
    bits, spare_bits = divmod(codes.shape[-1] * _WORD_BITS, part.cols)
    if spare_bits:
        raise _misshapen(codes, place, part)
    groups = scales.shape[-1] if scales.shape[:-1] == codes.shape[:-1] else 0
    if not groups or part.cols % groups:
        raise _misshapen(scales, place, part)
    group, mode, biases = part.cols // groups, "affine", None
    if scales.dtype == "U8":
        mode = _BYTE_SCALED_MODES.get((bits, group), "of byte scales")
    scheme = Scheme(mode, bits, group)
    scheme.require_supported(f"{codes.path}: tensor {codes.name}")
    if mode == "affine":
        require_floats(scales)
        biases = tensors.tensor(f"{place.name}.biases", scales.shape)
        if biases.dtype != scales.dtype:
            raise CheckpointError(
                f"{biases.path}: tensor {biases.name} is {biases.dtype}, "
                f"but must be {scales.dtype} like its scales"
            )
    layout = scheme.layout(prod(codes.shape[:-1]), part.cols, scales.dtype)
    return StoredMatrix(
        codes.name, layout, _whole(codes), _whole(scales), biases=_whole(biases) if biases else None
    )


def array_tensor(tensors: Tensors, name: str, shape: tuple[int, ...] | None) -> StoredTensor:
    """As `Tensors.tensor`, but it may be renamed, joined to others, or a filter in MLX's order."""
    place = array_place(tensors, name)
    if not shape:
        return tensors.tensor(place.name)
    stored = tensors.tensor(place.name).shape
    if len(shape) == 3 and shape[1] == 1 and stored[2:] == (1,):
        shape = shape[0], shape[2], 1  # Moving an axis of one moves no value.
    pieces = place.pieces or 1
    whole = tensors.tensor(place.name, (pieces * shape[0], *shape[1:]))
    if pieces == 1:
        return whole
    size = whole.nbytes // pieces
    return whole._replace(offset=whole.offset + place.number * size, nbytes=size, shape=shape)


def is_raised(tensors: Tensors, name: str) -> bool:
    """Whether one was added to a norm of Qwen3.5. Its filters' axes were moved at the same time."""
    if not name.endswith(_RAISED_NORMS):
        return False
    layers = (f"model.layers.{index}" for index in count())
    for layer in takewhile(lambda layer: f"{layer}.input_layernorm.weight" in tensors, layers):
        if (filters := f"{layer}.linear_attn.conv1d.weight") in tensors:
            return tensors.tensor(filters).shape[2:] == (1,)
    return False


def _whole(tensor: StoredTensor) -> Extent:
    return Extent(tensor.file, tensor.offset, tensor.nbytes)


def _misshapen(tensor: StoredTensor, place: Place, part: Part) -> CheckpointError:
    need = f"{(place.pieces or 1) * part.rows} rows of {part.cols} values"
    return CheckpointError(
        f"{tensor.path}: tensor {tensor.name} has shape {list(tensor.shape)}, but the model's "
        f"configuration needs {need}{'' if place.pieces else ' for each of its experts'}"
    )
