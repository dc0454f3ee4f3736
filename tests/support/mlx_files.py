"""Convert a tiny release as mlx-lm does, and write a twin that has the same values as floats."""

import json
import re
import shutil
import zlib

import numpy as np

from colibri_py.weights.sources.open_files import read_bytes
from colibri_py.weights.sources.safetensors import read_tensors
from colibri_py.weights.sources.shards import INDEX_FILE, Checkpoint, text_name
from tests.support.random_tensors import Recipe, write_json, write_safetensors

BITS = (2, 3, 4, 5, 6, 8)
_ROLES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_PACKED = {"weight_packed": "weight", "weight_scale": "scales"}


def write_mlx(release, root, *, quantized=True):
    """The two folders. Each module's bits follow from its name, and some modules stay floats."""
    config = json.loads((release / "config.json").read_text())
    values = config | config.get("text_config", {})
    twin = _read(release)
    # Each is a list of views into the twin's arrays, so that rounding can be written back.
    views = {}
    for name, array in twin.items():
        for own, view in _sanitized(name, array, config["model_type"], values):
            views.setdefault(own, []).append(view)

    tensors, record = {}, {"group_size": 32, "bits": 4, "mode": "affine"}
    for name, pieces in views.items():
        module, whole = name.removesuffix(".weight"), np.concatenate(pieces)
        draw = zlib.crc32(name.encode())
        is_matrix = module != name and whole.ndim > 1 and whole.shape[-1] % 32 == 0
        if whole.dtype == np.uint8:
            is_codes = module != name
            tensors[name] = whole.view(np.uint32) if is_codes else whole
            record |= {module: {"group_size": 32, "bits": 4, "mode": "mxfp4"}} if is_codes else {}
        elif quantized and is_matrix and draw % 7:
            bits, group = BITS[draw % 7 - 1], 32 if whole.shape[-1] % 64 else 64
            planes, rounded = affine(whole, bits, group)
            tensors |= {f"{module}.{plane}": array for plane, array in planes.items()}
            record[module] = {"group_size": group, "bits": bits}
            for piece, new in zip(pieces, np.split(rounded, len(pieces)), strict=True):
                piece[...] = new
        else:
            tensors[name] = whole
            record |= {module: False} if is_matrix else {}

    prefix = "language_model." if "text_config" in config else ""
    record = {prefix * ("." in key or key == "lm_head") + key: own for key, own in record.items()}
    added = {"quantization": record, "quantization_config": record} if quantized else {}
    tensors = {prefix + name: array for name, array in tensors.items()}
    return _write(release, root / "mlx", config | added, tensors), _write(
        release, root / "twin", config, twin
    )


def affine(values, bits, group):
    """The three tensors, and what they stand for. Scales are powers of two, of either sign."""
    groups = values.reshape(*values.shape[:-1], -1, group)
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    step = np.exp2(np.ceil(np.log2((high - low) / (2**bits - 1))))
    scales = np.where(high > -low, -step, step)
    biases = np.round(np.where(high > -low, high, low) / step) * step
    codes = np.clip(np.round((groups - biases) / scales), 0, 2**bits - 1).astype(np.uint8)
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    packed = np.packbits(stream.reshape(*values.shape[:-1], -1), axis=-1, bitorder="little")
    planes = {"scales": scales[..., 0], "biases": biases[..., 0]}
    planes = {name: plane.astype(np.float16) for name, plane in planes.items()}
    planes["weight"] = np.ascontiguousarray(packed).view(np.uint32)
    return planes, (scales * codes + biases).reshape(values.shape)


def _read(release):
    checkpoint, arrays = Checkpoint(release), {}
    for file, *_ in checkpoint.files:
        for stored, tensor in read_tensors(file).items():
            if (name := text_name(stored)) not in checkpoint:
                continue
            if tensor.dtype == "U8":
                arrays[name] = read_bytes(file, tensor.offset, tensor.nbytes).reshape(tensor.shape)
            else:
                arrays[name] = checkpoint.floats(name)
    # Experts are stacked in the order of their numbers, and K3 joins q, k and v in that order.
    numbered = {name: re.sub(r"\d+", lambda match: match[0].zfill(4), name) for name in arrays}
    order = sorted(arrays, key=lambda name: (".q_" not in name, numbered[name]))
    return {name: arrays[name] for name in order}


def _sanitized(name, array, family, config):
    if family.startswith("kimi"):
        name = name.replace("block_sparse_moe", "mlp").replace("gate.e_score", "e_score")
        name = name.replace("_conv1d", "_conv.conv")
        layer = re.search(r"\d+", name)
        is_kda = layer and int(layer[0]) + 1 in config["linear_attn_config"]["kda_layers"]
        if family == "kimi_k3" and is_kda:
            name = re.sub(r"\.[qkv]_(proj|conv)", r".qkv_\1", name)
    if match := re.fullmatch(r"(.+)\.experts\.\d+\.(\w+)\.(\w+)", name):
        block, role, plane = match.groups()
        yield (
            f"{block}.switch_mlp.{_ROLES.get(role, role)}.{_PACKED.get(plane, plane)}",
            array[None],
        )
    elif family == "gpt_oss" and ".experts." in name:
        yield from _gpt_oss_experts(name, array)
    elif match := re.fullmatch(r"(.+)\.(experts\.\w+_proj|\w+put_linear)\.weight", name):
        stack = f"{match[1]}.{'experts.switch_glu' if family == 'gemma4' else 'switch_mlp'}"
        roles = ["down"] if "down" in name or "output" in name else ["gate", "up"]
        for role, view in zip(roles, np.split(array, len(roles), axis=1), strict=True):
            yield f"{stack}.{role}_proj.weight", view
    elif "kv_b_proj" in name:
        heads = array.reshape(config["num_attention_heads"], -1, array.shape[-1])
        keys, values = np.split(heads, [config["qk_nope_head_dim"]], axis=1)
        yield name.replace("kv_b_proj", "embed_q"), keys.swapaxes(1, 2)
        yield name.replace("kv_b_proj", "unembed_out"), values
    elif "conv" in name:
        yield name, array.swapaxes(1, 2)
    elif family.startswith("qwen3_5") and "norm" in name and "linear_attn" not in name:
        yield name, array + 1
    else:
        yield name, array


def _gpt_oss_experts(name, array):
    experts, roles, plane = re.fullmatch(r"(.+)\.(\w+)_proj[._](\w+)", name).groups()
    if plane == "weight":
        is_packed = array.dtype == np.uint8
        array = array.reshape(*array.shape[:2], -1) if is_packed else array.swapaxes(1, 2)
    roles = roles.split("_")
    for first, role in enumerate(roles):
        yield f"{experts}.{role}_proj.{plane}", array[:, first :: len(roles)]


def _write(release, folder, config, tensors):
    shutil.copytree(release, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    write_json(folder / "config.json", config)
    write_json(folder / INDEX_FILE, {"weight_map": dict.fromkeys(tensors, "model.safetensors")})
    write_tensors(folder, tensors)
    return folder


def write_tensors(folder, tensors):
    def recipe(array):
        dtype = f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        return Recipe(dtype, array.shape, lambda _: np.ascontiguousarray(array))

    recipes = {name: recipe(array) for name, array in tensors.items()}
    write_safetensors(folder / "model.safetensors", recipes, seed=0)
