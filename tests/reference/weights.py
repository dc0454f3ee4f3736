"""The reference's own reader of checkpoints, so that a fault in the engine's cannot hide."""

import json

import numpy as np

from tests.reference.formats import decode_bf16

STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "U8": "u1"}


def read_safetensors(path):
    """A file's tensors as stored (BF16 as uint16), and its metadata."""
    content = path.read_bytes()
    data_start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:data_start])
    metadata = header.pop("__metadata__", {})
    data = np.frombuffer(content, np.uint8, offset=data_start)
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        tensors[name] = data[begin:end].view(STORAGE[entry["dtype"]]).reshape(entry["shape"])
    return tensors, metadata


def read_config(folder):
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    return config | config.get("text_config", {})


class Weights:
    """The tensors under a prefix: floats as float64, U8 as stored."""

    def __init__(self, tensors, prefix=""):
        self._tensors = tensors
        self._prefix = prefix

    @classmethod
    def read(cls, folder):
        tensors = {}
        for path in folder.glob("*.safetensors"):
            for name, tensor in read_safetensors(path)[0].items():
                tensors[name.removeprefix("language_model.")] = tensor
        return cls(tensors)

    def under(self, prefix):
        return Weights(self._tensors, f"{self._prefix}{prefix}.")

    def __getitem__(self, name):
        stored = self._tensors[self._prefix + name]
        if stored.dtype == np.uint8:
            return stored
        return decode_bf16(stored) if stored.dtype == np.uint16 else stored.astype(np.float64)

    def project(self, name, x):
        return x @ self[f"{name}.weight"].T
