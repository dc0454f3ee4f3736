"""Each argument of each public function, replaced by each odd value, gives a result or an error."""

import inspect

import numpy as np
import pytest
from numpy import ones

from colibri_py import ops
from colibri_py.errors import ColibriError
from colibri_py.ops import Format
from tests.ops.cases import kda_arguments

ROWS, VECTOR, HEADS, CACHE = ones((2, 32)), ones(32), ones((2, 2, 8)), ones((2, 4, 16))
WEIGHTS = ops.quantize(ROWS, Format.INT4_GROUPED, group=16)
EXPERTS = {0: ops.Expert(ROWS, ROWS, ROWS.T), 1: ops.Expert(ROWS, ROWS, ROWS.T)}
ROUTED = {"x": ROWS, "ids": np.array([[0], [1]]), "weights": ones((2, 1))}
GATED = {"gate": ROWS, "up": ROWS}

# Makers of valid arguments. Those with defaults are added from the signature.
VALID = {
    "Weights": lambda: {
        "format": Format.INT4_GROUPED,
        "codes": WEIGHTS.codes,
        "scales": WEIGHTS.scales,
        "cols": 32,
        "group": 16,
    },
    "add": lambda: {"x": ROWS, "y": ROWS},
    "attention": lambda: {
        "q": ones((2, 2, 16)),
        "cache": CACHE[:1],
        "position": 2,
        "scale": 1.0,
        "latent_dim": 8,
        "selected": np.array([[0, 2], [1, 3]]),
    },
    "attn_res_mix": lambda: {"vectors": HEADS, "norm_weight": ones(8), "projection": ones(8)},
    "clamp": lambda: {"x": ROWS, "limit": 1.0},
    "cpu_backend": lambda: {"threads": 1},
    "from_gguf": lambda: {"format": Format.Q8, "blocks": np.ones((2, 34), np.uint8), "cols": 32},
    "dequantize": lambda: {"weights": WEIGHTS},
    "embed": lambda: {"table": WEIGHTS, "ids": np.array([0, 1])},
    "index_select": lambda: {
        "q": HEADS,
        "head_weights": ones((2, 2)),
        "keys": ones((6, 8)),
        "position": 3,
        "top_k": 2,
    },
    "kda_conv_silu": lambda: {"x": ROWS, "window": ones((1, 32)), "taps": ROWS},
    "kda_l2_norm": lambda: {"q": HEADS, "k": HEADS},
    "kda_state": lambda: {
        "state": ones((2, 8, 8)),
        "beta": ones((2, 2)),
        **dict.fromkeys(("q", "k", "v", "decay"), HEADS),
    },
    "kda_step": lambda: kda_arguments(np.random.default_rng(0), 2, 2, 8),
    "kv_clear": lambda: {"cache": CACHE, "begin": 1, "end": 2},
    "kv_write": lambda: {"cache": CACHE, "first": HEADS, "second": HEADS, "position": 1},
    "layer_norm": lambda: {"x": ROWS, "weight": VECTOR, "bias": VECTOR},
    "matmul": lambda: {"x": ROWS, "weights": WEIGHTS},
    "moe_block_begin": lambda: ROUTED | {"experts": EXPERTS, "situ_caps": (4.0, 25.0)},
    "moe_block_end": lambda: {
        "pending": ops.moe_block_begin(**ROUTED, experts={}),
        "experts": EXPERTS,
    },
    "quantize": lambda: {"values": ones((1, 256)), "format": Format.INT4_GROUPED},
    "rms_norm": lambda: {"x": ROWS, "weight": VECTOR},
    "rope": lambda: {"x": HEADS},
    "rotate": lambda: {"x": ROWS},
    "route": lambda: {"logits": ROWS, "top_k": 2, "bias": VECTOR},
    "sigmoid_gate": lambda: GATED,
    "silu_gate": lambda: GATED,
    "situ_gate": lambda: GATED,
}
ODD_VALUES = [
    *(None, True, "one", "\ud800", b"one", object(), 1j, [], {}, [None], (1, "a"), {0: None}),
    *(0, -1, 1, 2, 3, 5, 6, 2**28 - 16, 2**31, 2**63 - 1, 2**64, -(2**63), 10**400, np.int8(127)),
    *(0.5, 1e-320, 1e300, np.inf, -np.inf, np.nan, ones(2), WEIGHTS),
]


def other_layouts(array):
    """The same values at other strides, unaligned, and read-only."""
    unaligned = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    unaligned[...] = array
    read_only = array.copy()
    read_only.flags.writeable = False
    gapped, backwards = array.repeat(2, axis=-1)[..., ::2], array[::-1].copy()[::-1]
    return [unaligned, read_only, gapped, backwards, np.asfortranarray(array)]


def odd_arrays(array):
    for dtype in (bool, np.uint8, np.int64, np.uint64, ">f4", np.float16, complex, object, str):
        yield array.astype(dtype)
    for value in (np.nan, np.inf, -np.inf, 3e38, -1, 2**20, 2**31, 2**32, -(2**63), 2**64 - 1):
        yield np.full(array.shape, value)
    yield from (array[None], array[0], array.T, np.ma.masked_all(array.shape, array.dtype))
    for axis in range(array.ndim):
        yield from (array.take(range(length), axis, mode="wrap") for length in (0, 1, 3, 33))
        huge = list(array.shape)
        huge[axis] = 2**48  # takes no memory until it is copied
        yield np.broadcast_to(array.ravel()[0], huge)


def test_no_function_is_left_out():
    without_arrays = {"gpu_backend", "instruction_sets"}
    types = {"Backend", "Expert", "Format", "PendingMoe"}
    assert VALID.keys() == set(ops.__all__) - without_arrays - types


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", VALID)
def test_any_argument_gives_a_result_or_a_colibri_error(name):
    function = getattr(ops, name)
    parameters = inspect.signature(function).parameters
    backend = {"backend": ops.cpu_backend(threads=1)} if "backend" in parameters else {}
    function(**VALID[name]() | backend)
    escaped = []
    for parameter in parameters:
        valid = VALID[name]().get(parameter)
        for value in [*ODD_VALUES, *(odd_arrays(valid) if isinstance(valid, np.ndarray) else ())]:
            try:
                function(**VALID[name]() | backend | {parameter: value})
            except ColibriError:
                continue
            except Exception as error:
                escaped.append(f"{parameter}={value!a:.30}: {error!a:.90}")
    assert not escaped, "\n".join(escaped)


@pytest.mark.parametrize("value", ODD_VALUES, ids=lambda value: type(value).__name__)
def test_no_odd_value_names_a_gpu(value):
    with pytest.raises(ColibriError):
        ops.gpu_backend(value)


@pytest.mark.parametrize("name", sorted(VALID.keys() - {"cpu_backend"}))
def test_the_layout_of_an_array_changes_nothing(name):
    finish = dict.fromkeys(("Weights", "quantize", "from_gguf"), ops.dequantize)
    finish["moe_block_begin"] = ops.moe_block_end

    def result(arguments):
        return finish.get(name, lambda value: value)(getattr(ops, name)(**arguments))

    for parameter, valid in VALID[name]().items():
        if not isinstance(valid, np.ndarray):
            continue
        if valid.dtype.kind == "f":
            valid = np.random.default_rng(0).random(valid.shape, np.float32)
        expected = result(VALID[name]() | {parameter: valid})
        for array in other_layouts(valid):
            np.testing.assert_equal(result(VALID[name]() | {parameter: array}), expected)
