import numpy as np
import pytest
from numpy import ones

from colibri_py import ops
from colibri_py.errors import InputError
from colibri_py.ops import Format
from tests.ops.cases import kda_arguments, moe_block

ROWS = ones((2, 8))
CACHE = ones((2, 4, 8))
HALF_ENTRY = ones((1, 2, 4))
BYTES = ones((2, 16), np.uint8)
EXPERT = ops.Expert(ones((4, 8)), ones((4, 8)), ones((8, 4)))
WIDER_EXPERT = ops.Expert(ones((5, 8)), ones((5, 8)), ones((8, 5)))
ROUTED = ROWS, [[0], [1]], ones((2, 1))

# What the message must say, and a call that earns it.
REFUSALS = [
    (r"\[add\] need y of shape \[2, 8\]", lambda: ops.add(ROWS, ones(8))),
    ("x of shape", lambda: ops.add([], [])),
    ("rectangular", lambda: ops.add([[1], [1, 2]], ROWS)),
    ("complex", lambda: ops.add(ROWS * 1j, ROWS)),
    ("x of float32", lambda: ops.add(["one"], [1])),
    ("a Backend", lambda: ops.add(ROWS, ROWS, backend="cpu")),
    ("weight of shape", lambda: ops.rms_norm(ROWS, ones(7))),
    ("up of shape", lambda: ops.silu_gate(ROWS, ROWS.T)),
    ("cap", lambda: ops.situ_gate(ROWS, ROWS, 0, 25)),
    ("attn_res_mix", lambda: ops.attn_res_mix(ones((129, 1, 8)), ones(8), ones(8))),
    ("matmul", lambda: ops.matmul(ROWS, ones((3, 7)))),
    ("matmul", lambda: ops.matmul(ROWS, ones((3, 8)), heads=2)),
    ("matmul", lambda: ops.matmul(ROWS, ones((3, 8)), heads=3)),
    ("matmul", lambda: ops.matmul(ROWS, ones((3, 8)), heads=4)),
    ("not rotated", lambda: ops.embed(ops.quantize(ones((1, 256)), Format.LATTICE), [0])),
    ("multiples of 8", lambda: ops.attention(HALF_ENTRY, CACHE, 0, scale=1)),
    ("multiples of 8", lambda: ops.kda_state(ones((2, 4, 4)), *[HALF_ENTRY] * 4, ones((1, 2)))),
    ("ids from 0 to 1", lambda: ops.embed(ROWS, [2])),
    ("ids from 0 to 1", lambda: ops.embed(ROWS, [-1])),
    ("ids of int64", lambda: ops.embed(ROWS, [0.5])),
    ("one of the formats", lambda: ops.quantize(ROWS, 9)),
    ("no encoder", lambda: ops.quantize(ROWS, Format.MXFP4)),
    ("blocks of 256", lambda: ops.quantize(ROWS, Format.LATTICE)),
    ("blocks of 32", lambda: ops.quantize(ROWS, Format.Q4)),
    ("multiple of 16", lambda: ops.quantize(ROWS, Format.INT4_GROUPED, group=10)),
    ("need scales", lambda: ops.Weights(Format.MXFP4, BYTES, cols=32)),
    ("scales of uint8", lambda: ops.Weights(Format.MXFP4, BYTES, ones(2), cols=32)),
    ("bytes of codes", lambda: ops.Weights(Format.INT8_ROW, BYTES, ones(2), cols=17)),
    ("bytes of scales", lambda: ops.Weights(Format.INT8_ROW, BYTES, ones(3), cols=16)),
    ("codes of uint16", lambda: ops.Weights(Format.BF16, ROWS, cols=8)),
    ("rectangular", lambda: ops.Weights(Format.F32, [[1], [1, 2]], cols=2)),
    ("even head width", lambda: ops.rope(ones((1, 1, 3)))),
    ("position", lambda: ops.rope(CACHE, -1)),
    ("position", lambda: ops.rope(CACHE, 2**30)),
    ("within a cache of 4", lambda: ops.kv_write(CACHE, HALF_ENTRY, HALF_ENTRY, 4)),
    ("kv_write", lambda: ops.kv_write(CACHE, HALF_ENTRY, ones((1, 2, 5)), 0)),
    ("kv_clear", lambda: ops.kv_clear(CACHE, 0, 5)),
    ("kv_clear", lambda: ops.kv_clear(CACHE, 3, 2)),
    ("within a cache of 4", lambda: ops.attention(HALF_ENTRY, CACHE, 4, scale=1)),
    ("heads in", lambda: ops.attention(ones((1, 3, 8)), CACHE, 0, scale=1, latent_dim=8)),
    ("attention", lambda: ops.attention(ones((1, 2, 8)), CACHE, 0, scale=1, latent_dim=16)),
    ("window of shape", lambda: ops.kda_conv_silu(ROWS, ones((4, 8)), ones((4, 8)))),
    ("k of shape", lambda: ops.kda_l2_norm(ROWS, ones(8))),
    ("state of shape", lambda: ops.kda_state(CACHE, *[HALF_ENTRY] * 4, ones((1, 2)))),
    ("top-k of at most 8", lambda: ops.route(ROWS, 9)),
    ("top_k", lambda: ops.route(ROWS, 0)),
    ("scoring", lambda: ops.route(ROWS, 1, scoring="best")),
    ("bias of shape", lambda: ops.route(ROWS, 1, bias=ones(7))),
    (r"routed experts \[1\]", lambda: moe_block(*ROUTED, {0: EXPERT})),
    ("one shape and format", lambda: moe_block(*ROUTED, {0: EXPERT, 1: WIDER_EXPERT})),
    ("mapping", lambda: moe_block(*ROUTED, [EXPERT, EXPERT])),
    ("gate, up and down", lambda: moe_block(*ROUTED, {0: EXPERT[:2], 1: EXPERT})),
    ("moe_block", lambda: moe_block(ones((1, 7)), [[0]], [[1]], {0: EXPERT})),
]


@pytest.mark.parametrize(("message", "call"), REFUSALS)
def test_bad_input_is_refused(message, call):
    with pytest.raises(InputError, match=message):
        call()


def test_each_argument_of_the_kda_step_is_checked(rng):
    arguments = kda_arguments(rng, 2, 3, 8)
    for name, values in arguments.items():
        with pytest.raises(InputError, match=f"need {name} of shape"):
            ops.kda_step(**arguments | {name: values[..., :-1]})


def test_arguments_are_never_changed(rng):
    arguments = kda_arguments(rng, 2, 3, 8)
    copies = {name: values.copy() for name, values in arguments.items()}
    ops.kda_step(**arguments)
    ops.rotate(arguments["qkv"])
    np.testing.assert_equal(arguments, copies)
