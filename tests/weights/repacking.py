"""Write a model in upstream's formats, and a twin with the same values as F32."""

import json
import shutil

import numpy as np

from colibri_py.weights.sources.safetensors import read_header
from colibri_py.weights.sources.shards import Checkpoint
from tests.reference.weights import read_safetensors

_DTYPES = {"uint8": "U8", "int8": "I8", "uint16": "BF16", "float16": "F16", "float32": "F32"}
_BITS = {1: 8, 2: 4, 3: 2, 4: 4, 5: 3}


def write_shard(path, tensors, stamps=None):
    header = {"__metadata__": {"colibri.fmt": json.dumps(stamps)}} if stamps else {}
    end = 0
    for name, array in tensors.items():
        offsets = end, (end := end + array.nbytes)
        dtype = _DTYPES[array.dtype.name]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    data = b"".join(array.tobytes() for array in tensors.values())
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def _packed(codes, bits):
    """Along the last axis, with the first code in the lowest bits."""
    planes = codes[..., None] >> np.arange(bits) & 1
    return np.packbits(planes.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little")


def quantize(values, number, group=16):
    """The codes and scales of formats 1 to 5, and the values that they stand for."""
    rows, cols = values.shape
    bits, group = _BITS[number], {4: group, 5: 64}.get(number, cols)
    middle = 2 ** (bits - 1)
    groups = np.pad(values, ((0, 0), (0, -cols % group))).reshape(rows, -1, group)
    scales = np.abs(groups).max(axis=-1, keepdims=True) / np.float32(middle - 1)
    signed = np.rint(groups / scales).astype(int)
    restored = (signed.astype(np.float32) * scales).reshape(rows, -1)[:, :cols]
    if number == 1:
        codes = signed.astype(np.uint8)
    elif number == 5:
        codes = np.concatenate([_packed(signed + middle, 2), _packed(signed + middle >> 2, 1)], -1)
    else:
        codes = _packed((signed + middle).reshape(rows, -1)[:, :cols], bits)
    return codes.reshape(rows, -1), scales[..., 0], restored


def repack(source, root, choose, *, flat=True, merge_experts=False):
    """`choose` gives a tensor's format number, or None. Scales get a shard of their own."""
    checkpoint = Checkpoint(source)
    weights, scales, twin = {}, {}, {}
    for path, *_ in checkpoint.copies:
        arrays, _ = read_safetensors(path)
        for name in read_header(path):
            weights[name] = twin[name] = arrays[name]
            if name.endswith(".weight") and arrays[name].ndim == 2 and (number := choose(name)):
                values = checkpoint.floats(name.removeprefix("language_model."))
                weights[name], scales[f"{name}.qs"], twin[name] = quantize(values, number)
    if flat:
        weights = {name: array.ravel() for name, array in weights.items()}
        scales = {name: array.ravel() for name, array in scales.items()}
    if merge_experts:
        _merge_experts(weights, scales)
    for name, shards in ("repacked", [weights, scales]), ("twin", [twin]):
        shutil.copytree(source, root / name, ignore=shutil.ignore_patterns("*.safetensors*"))
        for number, tensors in enumerate(shards):
            write_shard(root / name / f"out-{number:05}.safetensors", tensors)
    return root / "repacked", root / "twin"


def _merge_experts(weights, scales):
    for expert in {name.rsplit(".", 2)[0] for name in weights if ".experts." in name}:
        names = [f"{expert}.{role}_proj.weight" for role in ("gate", "up", "down")]
        codes = np.concatenate([weights.pop(name) for name in names])
        weights[f"{expert}.merged_weight"] = codes.view(np.int8)
        scales[f"{expert}.qs"] = np.concatenate([scales.pop(f"{name}.qs") for name in names])
