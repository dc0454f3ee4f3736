"""A float32 copy of a checkpoint, holding the values that `bits` leaves of its weights.

Which matrix gets which format is stated here a second time, so that the engine's choice is tested.
"""

import shutil

import numpy as np

from colibri_py import _native
from colibri_py._native import Format, Matrix, MatrixLayout
from colibri_py.runtime.backend import cpu_backend
from colibri_py.runtime.graph import Graph
from tests.reference.formats import decode_bf16
from tests.reference.weights import read_config, read_safetensors
from tests.support.random_tensors import Recipe, write_safetensors

NEVER_QUANTIZED = (".gate", ".router.layer", ".f_a_proj", ".f_b_proj", ".b_proj", "_res_proj")
AT_LEAST_8_BITS = ("embed_tokens", "lm_head")
GQA_AT_LEAST_8_BITS = (".k_proj", ".v_proj")  # KDA has matrices of these names too


def write_dequantized(source, folder, bits):
    config = read_config(source)
    recipes = {}
    for path in source.glob("*.safetensors"):
        for name, values in read_safetensors(path)[0].items():
            if values.dtype == np.uint16:
                floats = decode_bf16(values).astype(np.float32)
                values = _as_held(name.removesuffix(".weight"), floats, bits, config)
            dtype = "U8" if values.dtype == np.uint8 else "F32"
            recipes[name] = Recipe(dtype, values.shape, lambda _, values=values: values)
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    write_safetensors(folder / "model.safetensors", recipes, seed=0)
    return folder


def _as_held(name, values, bits, config):
    if values.ndim == 1 or name.endswith(NEVER_QUANTIZED):
        return values
    if name.endswith("kv_b_proj"):  # absorbed: each head's key map is held transposed
        by_head = values.reshape(config["num_attention_heads"], -1, values.shape[-1])
        key_maps, value_maps = np.split(by_head, [config["qk_nope_head_dim"]], axis=1)
        key_maps = _round_trip(key_maps.swapaxes(1, 2), Format.Q8).swapaxes(1, 2)
        by_head = np.concatenate([key_maps, _round_trip(value_maps, Format.Q8)], axis=1)
        return by_head.reshape(values.shape)
    eight = bits == 8 or name.endswith(AT_LEAST_8_BITS)
    eight |= config["model_type"] == "granitemoe" and name.endswith(GQA_AT_LEAST_8_BITS)
    return _round_trip(values, Format.Q8 if eight else Format.Q4)


def _round_trip(values, matrix_format):
    """Encode the rows, and decode them by looking each up as an embedding."""
    rows = np.ascontiguousarray(values.reshape(-1, values.shape[-1]))
    layout = MatrixLayout.packed(matrix_format, *rows.shape)
    encoded = np.zeros(layout.end, np.uint8)
    _native.encode(rows, layout, encoded)

    backend = cpu_backend(exact=True, threads=1)
    buffer, ids = backend.buffer(layout.end), backend.tensor(len(rows), 1)
    backend.write_bytes(buffer, 0, encoded)
    backend.write(ids, np.arange(len(rows), dtype=np.int32))
    graph = Graph(backend, backend.tensor(1, 1))
    decoded = graph.embed(Matrix(buffer, layout), ids)
    graph.finish().run()
    return backend.read(decoded).reshape(values.shape)
