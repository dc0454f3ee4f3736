"""
The native module. Its stub is generated from csrc/python: see .ci/stub.
"""

from collections.abc import Sequence
import enum
import os
import pathlib
from typing import Annotated, overload

import numpy
import numpy.typing
from numpy.typing import NDArray


class Format(enum.IntEnum):
    F32 = 0

    INT8_ROW = 1

    INT4_GROUPED = 4

    LATTICE = 6

    MXFP4 = 7

    FP8 = 8

    BF16 = 16

    F16 = 17

    Q8 = 18

    Q4 = 19

    Q4_1 = 20

    Q5_0 = 21

    Q5_1 = 22

    IQ4_NL = 23

    Q2_K = 24

    Q3_K = 25

    Q4_K = 26

    Q5_K = 27

    Q6_K = 28

    IQ4_XS = 29

    IQ1_S = 30

    IQ1_M = 31

    IQ2_XXS = 32

    IQ2_XS = 33

    IQ2_S = 34

    IQ3_XXS = 35

    IQ3_S = 36

    AFFINE2_BF16 = 40

    AFFINE2_F16 = 41

    AFFINE2_F32 = 42

    AFFINE3_BF16 = 43

    AFFINE3_F16 = 44

    AFFINE3_F32 = 45

    AFFINE4_BF16 = 46

    AFFINE4_F16 = 47

    AFFINE4_F32 = 48

    AFFINE5_BF16 = 49

    AFFINE5_F16 = 50

    AFFINE5_F32 = 51

    AFFINE6_BF16 = 52

    AFFINE6_F16 = 53

    AFFINE6_F32 = 54

    AFFINE8_BF16 = 55

    AFFINE8_F16 = 56

    AFFINE8_F32 = 57

class FormatInfo:
    @property
    def column_step(self) -> int: ...

    @property
    def scale_dtype(self) -> str: ...

    @property
    def is_float(self) -> bool: ...

    @property
    def is_in_blocks(self) -> bool: ...

    @property
    def has_biases(self) -> bool: ...

    @property
    def is_tuned_on_gpu(self) -> bool: ...

    @property
    def is_rotated(self) -> bool: ...

    @property
    def has_block_scales(self) -> bool: ...

def format_info(format: Format) -> FormatInfo: ...

class MatrixLayout:
    @staticmethod
    def packed(format: Format, rows: int, cols: int, group: int = 0) -> MatrixLayout: ...

    def placed(self, codes: int, scales: int) -> MatrixLayout: ...

    def strided(self, code_stride: int, scale_stride: int) -> MatrixLayout: ...

    def row_range(self, first: int, count: int) -> MatrixLayout: ...

    @property
    def format(self) -> Format: ...

    @property
    def rows(self) -> int: ...

    @property
    def cols(self) -> int: ...

    @property
    def group(self) -> int: ...

    @property
    def codes(self) -> int: ...

    @property
    def scales(self) -> int: ...

    @property
    def code_stride(self) -> int: ...

    @property
    def scale_stride(self) -> int: ...

    @property
    def bias_distance(self) -> int: ...

    @property
    def code_row_bytes(self) -> int: ...

    @property
    def scale_row_bytes(self) -> int: ...

    @property
    def end(self) -> int: ...

def encode(values: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu', writable=False)], layout: MatrixLayout, out: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu')]) -> None: ...

def decode(bytes: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu', writable=False)], layout: MatrixLayout, out: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu')]) -> None: ...

def narrow_row_bytes(bits: int, cols: int) -> int: ...

def widen_codes(stored: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu', writable=False)], bits: int, layout: MatrixLayout, out: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu')]) -> None: ...

def repeat_block_scales(stored: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu', writable=False)], layout: MatrixLayout, out: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu')]) -> None: ...

def split_blocks(stored: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu', writable=False)], layout: MatrixLayout, out: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu')]) -> None: ...

def rotate_in_place(rows: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order='C', device='cpu')]) -> None: ...

class Buffer:
    @staticmethod
    def placeholder(size: int) -> Buffer: ...

    @property
    def size(self) -> int: ...

    @property
    def address(self) -> int: ...

    @property
    def host_visible(self) -> bool: ...

class Tensor:
    def __init__(self, buffer: Buffer, offset: int, rows: int, cols: int, stride: int) -> None: ...

    @property
    def buffer(self) -> Buffer: ...

    @property
    def offset(self) -> int: ...

    @property
    def rows(self) -> int: ...

    @property
    def cols(self) -> int: ...

    @property
    def stride(self) -> int: ...

    @property
    def contiguous(self) -> bool: ...

class Matrix:
    def __init__(self, buffer: Buffer, layout: MatrixLayout) -> None: ...

    @property
    def buffer(self) -> Buffer: ...

    @property
    def layout(self) -> MatrixLayout: ...

class Spans:
    def __init__(self, starts: Tensor, first_row: int) -> None: ...

    @property
    def starts(self) -> Tensor: ...

    @property
    def first_row(self) -> int: ...

class PageType(enum.Enum):
    FLOAT32 = 0

    HALF = 1

    INT8 = 2

class Pages:
    def __init__(self, table: Tensor, storage: Sequence[Buffer], offset: int, heads: int, entry: int, type: PageType, head_positions: int = 128) -> None: ...

    @property
    def table(self) -> Tensor: ...

    @property
    def storage(self) -> list[Buffer]: ...

    @property
    def offset(self) -> int: ...

    @property
    def heads(self) -> int: ...

    @property
    def entry(self) -> int: ...

    @property
    def type(self) -> PageType: ...

    @property
    def position_bytes(self) -> int: ...

    @property
    def head_positions(self) -> int: ...

class Slots:
    def __init__(self, table: Tensor, storage: Sequence[Buffer]) -> None: ...

    @property
    def table(self) -> Tensor: ...

    @property
    def storage(self) -> list[Buffer]: ...

class ActivationKind(enum.Enum):
    SILU = 0

    SITU = 1

    SIGMOID = 2

    GELU = 3

    LIMITED = 4

    PRODUCT = 5

class Activation:
    def __init__(self, kind: ActivationKind, gate_cap: float = 0.0, up_cap: float = 0.0) -> None: ...

    @property
    def kind(self) -> ActivationKind: ...

    @property
    def gate_cap(self) -> float: ...

    @property
    def up_cap(self) -> float: ...

class Scoring(enum.Enum):
    SIGMOID = 0

    SOFTMAX = 1

class Lot(enum.Enum):
    ONLY = 0

    FIRST = 1

    LATER = 2

LOT_SLOTS: int = 2048

LOT_EXPERTS: int = 16

class ExpertLayout:
    def __init__(self, gate: MatrixLayout, up: MatrixLayout, down: MatrixLayout) -> None: ...

    @property
    def gate(self) -> MatrixLayout: ...

    @property
    def up(self) -> MatrixLayout: ...

    @property
    def down(self) -> MatrixLayout: ...

class ScratchFullError(Exception):
    pass

class Temporaries:
    def __init__(self) -> None: ...

    @property
    def most_bytes(self) -> float: ...

    @most_bytes.setter
    def most_bytes(self, arg: float, /) -> None: ...

    @property
    def held_bytes(self) -> int: ...

class Recording:
    def __init__(self, steady: bool = False, temporaries: Temporaries | None = None, as_alone: bool = False) -> None: ...

    def __len__(self) -> int: ...

    def embed(self, table: Matrix, ids: Tensor, out: Tensor) -> None: ...

    def matmul(self, x: Tensor, weights: Matrix, heads: int, out: Tensor) -> None: ...

    def copy(self, x: Tensor, out: Tensor) -> None: ...

    def scale(self, x: Tensor, factor: float, out: Tensor) -> None: ...

    def add(self, x: Tensor, y: Tensor, factor: float, out: Tensor) -> None: ...

    def clamp(self, x: Tensor, limit: float, soft: bool, out: Tensor) -> None: ...

    def position_scale(self, x: Tensor, spans: Spans, slope: float, floor: float, out: Tensor) -> None: ...

    def gate(self, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None: ...

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor) -> None: ...

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, out: Tensor) -> None: ...

    def rope(self, x: Tensor, frequencies: Tensor, spans: Spans, rows_per_position: int, interleaved: bool, out: Tensor) -> None: ...

    def attn_res_mix(self, blocks: Tensor, running: Tensor, scorer: Tensor, epsilon: float, out: Tensor) -> None: ...

    def short_conv(self, x: Tensor, taps: Tensor, slots: Slots, window_offset: int, advance: bool, out: Tensor) -> None: ...

    def kda_conv_silu(self, x: Tensor, taps: Tensor, window: Tensor, out: Tensor) -> None: ...

    def kda_l2_norm(self, x: Tensor, factor: float, out: Tensor) -> None: ...

    def kda_state(self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor, out: Tensor) -> None: ...

    def kda_step(self, qkv: Tensor, decay_logit: Tensor, beta_logit: Tensor, gate_logit: Tensor, taps: Tensor, decay_bias: Tensor, log_rate: Tensor, norm_weight: Tensor, log_floor: float, epsilon: float, silu_gate: bool, cyclic_keys: bool, slots: Slots, window_offset: int, state_offset: int, advance: bool, out: Tensor) -> None: ...

    def kv_write(self, first: Tensor, second: Tensor, spans: Spans, pages: Pages, overflow: Tensor) -> None: ...

    def kv_clear(self, cache: Tensor, kv_heads: int, begin: int, end: int) -> None: ...

    def index_select(self, q: Tensor, head_weights: Tensor, keys: Pages, spans: Spans, out: Tensor) -> None: ...

    def attention(self, q: Tensor, pages: Pages, heads: int, value_offset: int, scale: float, spans: Spans, selected: Tensor | None, window: int, sinks: Tensor | None, distance_bias: Tensor | None, out: Tensor) -> None: ...

    def route(self, logits: Tensor, bias: Tensor | None, scoring: Scoring, normalize: bool, scale: float, ids: Tensor, weights: Tensor, shared_weights: Tensor | None, expert_scales: Tensor | None) -> None: ...

    def moe_block_begin(self, x: Tensor, ids: Tensor, table: Tensor, storage: Sequence[Buffer], layout: ExpertLayout, activation: Activation, biases: Tensor | None, outputs: Tensor, lot: Lot) -> None: ...

    def moe_block_end(self, outputs: Tensor, weights: Tensor, out: Tensor) -> None: ...

    def draw(self, logits: Tensor, requests: Tensor, out: Tensor) -> None: ...

class Program:
    def run(self) -> None: ...

class Uploader:
    def start(self, source: Buffer, source_offset: int, target: Buffer, target_offset: int, size: int) -> None: ...

    def join(self) -> None: ...

class MemoryLimits:
    @property
    def free(self) -> int: ...

    @property
    def largest_buffer(self) -> int: ...

    @property
    def unified(self) -> bool: ...

class MacMemory:
    @property
    def total(self) -> int: ...

    @property
    def anonymous(self) -> int: ...

    @property
    def purgeable(self) -> int: ...

    @property
    def wired(self) -> int: ...

    @property
    def compressor(self) -> int: ...

class VulkanDevice:
    @property
    def index(self) -> int: ...

    @property
    def name(self) -> str: ...

    @property
    def kind(self) -> str: ...

    @property
    def memory(self) -> int: ...

    @property
    def unfit(self) -> str: ...

class Backend:
    @property
    def description(self) -> str: ...

    def counters(self) -> dict[str, int]: ...

    def facts(self) -> dict[str, str]: ...

    def tile_sides(self) -> list[int]: ...

    def use_tile_side(self, side: int) -> None: ...

    def memory_limits(self) -> MemoryLimits | None: ...

    def allocate(self, size: int) -> Buffer: ...

    def allocate_pinned(self, size: int) -> Buffer: ...

    def make_uploader(self) -> Uploader: ...

    def compile(self, recording: Recording) -> Program: ...

    def foresee(self, recording: Recording) -> None: ...

    def write(self, buffer: Buffer, offset: int, bytes: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu', writable=False)]) -> None: ...

    def read(self, buffer: Buffer, offset: int, bytes: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu')]) -> None: ...

    def wait(self) -> None: ...

def instruction_sets() -> list[str]: ...

def cpu_backend(threads: int, exact: bool, instruction_set: str) -> Backend: ...

def built_gpu_backends() -> list[str]: ...

def why_no_cuda() -> str: ...

def why_no_vulkan() -> str: ...

def vulkan_devices() -> list[VulkanDevice]: ...

def mac_memory() -> MacMemory | None: ...

def metal_is_emulated() -> bool: ...

def gpu_backend(name: str, exact: bool, device: int = 0, cache_folder: str | os.PathLike | None = None) -> Backend: ...

def count_gpu_temporaries(recording: Recording, exact: bool) -> None: ...

def compile_metal_kernels() -> list[str]: ...

READ_ALIGNMENT: int = 4096

CHECKSUM_BLOCK: int = 4096

def crc32c(content: bytes | numpy.typing.NDArray[numpy.uint8], before: int = 0, plain: bool = False) -> int: ...

def add_to_checksums(sums: Annotated[NDArray[numpy.uint32], dict(shape=(None,), order='C', device='cpu')], offset: int, content: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu', writable=False)]) -> None: ...

class WriteWatch:
    def __init__(self) -> None: ...

class File:
    def __init__(self, path: str | os.PathLike, watch: WriteWatch | None = None) -> None: ...

    @property
    def path(self) -> pathlib.Path: ...

    @property
    def size(self) -> int: ...

    @property
    def mtime_ns(self) -> int: ...

    @property
    def ctime_ns(self) -> int: ...

    @property
    def device(self) -> int: ...

    @property
    def has_failed(self) -> bool: ...

    @property
    def checksum_seed(self) -> int | None: ...

    @property
    def checked_bytes(self) -> int: ...

    def fileno(self) -> int: ...

    def expect_checksums(self, table: int, seed: int) -> None: ...

    def read(self, offset: int, target: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order='C', device='cpu')]) -> None: ...

class Transfer:
    @overload
    @staticmethod
    def copy(file: File, offset: int, size: int, buffer: Buffer, buffer_offset: int, padded: bool = False) -> Transfer: ...

    @overload
    @staticmethod
    def copy(file: str | os.PathLike, offset: int, size: int, buffer: Buffer, buffer_offset: int, padded: bool = False) -> Transfer: ...

    @staticmethod
    def convert(file: File, offset: int, stored_format: Format, target: Matrix, name: str) -> Transfer: ...

    @staticmethod
    def block_scales(file: File, offset: int, target: Matrix) -> Transfer: ...

    @staticmethod
    def widen(file: File, offset: int, bits: int, target: Matrix) -> Transfer: ...

    @staticmethod
    def split_blocks(file: File, offset: int, target: Matrix) -> Transfer: ...

    @property
    def size(self) -> int: ...

class Copy:
    def __init__(self, file: File, drive: int) -> None: ...

class Reader:
    def __init__(self, threads: int, unbuffered: bool, shards: Sequence[Sequence[Copy]] = ()) -> None: ...

    def submit(self, ticket: int, transfers: Sequence[Transfer], background: bool = False) -> None: ...

    def promote(self, ticket: int) -> None: ...

    def withdraw(self, ticket: int) -> bool: ...

    def collect(self, wait: bool = True) -> list[int]: ...

    def cancel(self) -> None: ...

    def counters(self) -> dict[str, int]: ...

def all_finite(logits: Annotated[NDArray[numpy.float32], dict(order='C', device='cpu', writable=False)]) -> bool: ...

def draw_token(logits: Annotated[NDArray[numpy.float32], dict(shape=(None,), order='C', device='cpu', writable=False)], temperature: float, last_of_top_k: int | None, top_p: float, min_p: float, seed: int) -> int: ...
