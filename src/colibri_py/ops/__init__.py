"""The native operations on NumPy arrays, with their shapes checked. docs/python.md lists them.

Arrays are converted to float32 and never changed: an operation with state returns the new state.
Each function runs on `backend`, by default the CPU in exact arithmetic.
"""

from colibri_py._native import Format, instruction_sets
from colibri_py.ops.attention import attention, index_select, kv_clear, kv_write, rope
from colibri_py.ops.backends import cpu_backend, gpu_backend
from colibri_py.ops.kda import kda_conv_silu, kda_l2_norm, kda_state, kda_step
from colibri_py.ops.matrices import Weights, dequantize, embed, from_gguf, matmul, quantize, rotate
from colibri_py.ops.moe import Expert, PendingMoe, moe_block_begin, moe_block_end, route
from colibri_py.ops.rowwise import (
    add,
    attn_res_mix,
    clamp,
    layer_norm,
    rms_norm,
    sigmoid_gate,
    silu_gate,
    situ_gate,
)
from colibri_py.runtime.backend import Backend

__all__ = [
    "Backend",
    "Expert",
    "Format",
    "PendingMoe",
    "Weights",
    "add",
    "attention",
    "attn_res_mix",
    "clamp",
    "cpu_backend",
    "dequantize",
    "embed",
    "from_gguf",
    "gpu_backend",
    "index_select",
    "instruction_sets",
    "kda_conv_silu",
    "kda_l2_norm",
    "kda_state",
    "kda_step",
    "kv_clear",
    "kv_write",
    "layer_norm",
    "matmul",
    "moe_block_begin",
    "moe_block_end",
    "quantize",
    "rms_norm",
    "rope",
    "rotate",
    "route",
    "sigmoid_gate",
    "silu_gate",
    "situ_gate",
]
