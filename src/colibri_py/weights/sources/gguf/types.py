"""The types of GGUF's tensors. Their numbers and names are ggml's."""

from typing import NamedTuple

from colibri_py._native import Format, MatrixLayout


class TensorType(NamedTuple):
    name: str
    format: Format  # which holds its values unchanged
    block_cols: int

    @property
    def block_bytes(self) -> int:
        block = MatrixLayout.packed(self.format, 1, self.block_cols)
        return block.code_row_bytes + block.scale_row_bytes


TYPES = {
    0: TensorType("F32", Format.F32, 1),
    1: TensorType("F16", Format.F16, 1),
    2: TensorType("Q4_0", Format.Q4, 32),
    3: TensorType("Q4_1", Format.Q4_1, 32),
    6: TensorType("Q5_0", Format.Q5_0, 32),
    7: TensorType("Q5_1", Format.Q5_1, 32),
    8: TensorType("Q8_0", Format.Q8, 32),
    10: TensorType("Q2_K", Format.Q2_K, 256),
    11: TensorType("Q3_K", Format.Q3_K, 256),
    12: TensorType("Q4_K", Format.Q4_K, 256),
    13: TensorType("Q5_K", Format.Q5_K, 256),
    14: TensorType("Q6_K", Format.Q6_K, 256),
    16: TensorType("IQ2_XXS", Format.IQ2_XXS, 256),
    17: TensorType("IQ2_XS", Format.IQ2_XS, 256),
    18: TensorType("IQ3_XXS", Format.IQ3_XXS, 256),
    19: TensorType("IQ1_S", Format.IQ1_S, 256),
    20: TensorType("IQ4_NL", Format.IQ4_NL, 32),
    21: TensorType("IQ3_S", Format.IQ3_S, 256),
    22: TensorType("IQ2_S", Format.IQ2_S, 256),
    23: TensorType("IQ4_XS", Format.IQ4_XS, 256),
    29: TensorType("IQ1_M", Format.IQ1_M, 256),
    30: TensorType("BF16", Format.BF16, 1),
    39: TensorType("MXFP4", Format.MXFP4, 32),
}
# Known only so that an error can name them.
UNREAD_TYPES = {
    **{9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64"},
    **{31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"},
    **{34: "TQ1_0", 35: "TQ2_0", 40: "NVFP4", 41: "Q1_0"},
}
