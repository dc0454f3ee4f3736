"""Matrices with one input, which a converter may have stored as one tensor."""

from collections.abc import Mapping
from typing import NamedTuple

from colibri_py.weights.manifest import Array
from colibri_py.weights.matrices import Part, StoredMatrix
from colibri_py.weights.sources.gguf.tensors import LazyFloats
from colibri_py.weights.sources.gguf.translation import Translation

Joins = Mapping[str, Mapping[str, int]]


class _Piece(NamedTuple):
    tensor: str
    first_row: int
    tensor_rows: int


def joined_qkv(query_rows: int, key_rows: int) -> Joins:
    return {"attn_qkv": {"attn_q": query_rows, "attn_k": key_rows, "attn_v": key_rows}}


class JoinedTranslation(Translation):
    def joins(self, layer: int) -> Joins:
        """For each such tensor that the layer may have, the rows of each piece, in order."""
        raise NotImplementedError

    def matrix(self, part: Part) -> StoredMatrix:
        if piece := self._piece(f"{part.name}.weight"):
            whole = self.tensors.matrix(piece.tensor, (piece.tensor_rows, part.cols))
            return whole.rows(piece.first_row, part.rows)
        return super().matrix(part)

    def floats(self, array: Array) -> LazyFloats:
        """Biases are joined as their matrices are."""
        if piece := self._piece(array.name):
            whole = self.tensors.floats(piece.tensor, (piece.tensor_rows, *array.shape[1:]))
            return lambda: whole()[piece.first_row :][: array.shape[0]]
        return super().floats(array)

    def _piece(self, name: str) -> _Piece | None:
        stored = self.stored_name(name) or ""
        if stored in self.tensors or not stored.startswith("blk."):
            return None
        _, layer, rest = stored.split(".", 2)
        module, _, suffix = rest.rpartition(".")
        for joined, rows in self.joins(int(layer)).items():
            if module in rows and (tensor := f"blk.{layer}.{joined}.{suffix}") in self.tensors:
                sizes = [*rows.values()]
                return _Piece(tensor, sum(sizes[: [*rows].index(module)]), sum(sizes))
        return None
