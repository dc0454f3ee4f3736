"""FP8's block scales as F32, for the releases that store them in 16 bits, as Qwen's do.

A read can repeat scales for each row, but only those of F32. So they are widened once, into a
file without a name. It has a byte for every 4,096 weights.
"""

import tempfile
from functools import cached_property

from colibri_py._native import File
from colibri_py.errors import CheckpointError
from colibri_py.weights.sources.open_files import read_floats
from colibri_py.weights.sources.safetensors import StoredTensor

FP8_SCALES_SUFFIX = "_scale_inv"


class WideScales:
    """Nothing is read until the first is asked for."""

    def __init__(self) -> None:
        self._tensors: list[StoredTensor] = []

    def note(self, tensor: StoredTensor) -> None:
        """Takes any tensor of the checkpoint, and keeps those that it is for."""
        if tensor.name.endswith(FP8_SCALES_SUFFIX) and tensor.dtype in ("BF16", "F16"):
            self._tensors.append(tensor)

    def place_of(self, file: File, offset: int) -> tuple[File, int]:
        """Where the scales that lie at this offset of a shard lie as F32."""
        widened, offsets = self._widened
        return widened, offsets[file, offset]

    @cached_property
    def _widened(self) -> tuple[File, dict[tuple[File, int], int]]:
        offsets = {}
        try:
            with tempfile.NamedTemporaryFile(prefix="colibri-scales-") as out:
                for tensor in self._tensors:
                    offsets[tensor.file, tensor.offset] = out.tell()
                    stored = tensor.file, tensor.offset, tensor.nbytes
                    out.write(read_floats(*stored, tensor.dtype).data)
                out.flush()
                widened = File(out.name)
        except OSError as error:
            raise CheckpointError(
                f"FP8 scales cannot be written to a temporary file ({error.strerror or error}): "
                "TMPDIR names another folder"
            ) from None
        self._tensors.clear()
        return widened, offsets
