"""FP8 releases whose block scales have 16 bits, as Qwen's do."""

import shutil
import tempfile

import numpy as np
import pytest

from colibri_py.errors import CheckpointError
from colibri_py.options import Settings
from colibri_py.tools.convert import Conversion
from tests.engine.running import assert_same_bits
from tests.weights.running import join_file, logits, split_file

# From F32 to the bytes of each type, and back.
NARROWINGS = {
    "BF16": (
        lambda values: (values.view("<u4") >> 16).astype("<u2"),
        lambda bits: (bits.astype("<u4") << 16).view("<f4"),
    ),
    "F16": (lambda values: values.astype("<f2"), lambda halves: halves.astype("<f4")),
}


def with_scales(source, folder, dtype, change):
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    folder.chmod(0o700)
    changed = 0
    for path in folder.glob("*.safetensors"):
        header, data = split_file(path)
        header.pop("__metadata__", None)
        new = b""
        for name, entry in header.items():
            content = data[slice(*entry["data_offsets"])]
            if name.endswith("_scale_inv"):
                content, entry["dtype"] = change(np.frombuffer(content, "<f4")).tobytes(), dtype
                changed += 1
            entry["data_offsets"] = len(new), len(new) + len(content)
            new += content
        join_file(path, header, new)
    assert changed
    return folder


@pytest.mark.parametrize("dtype", NARROWINGS)
def test_they_give_the_bits_of_the_same_scales_in_f32(golden, tmp_path, dtype):
    narrow, widen = NARROWINGS[dtype]
    source = golden / "glm-tiny/fp8"
    folder = with_scales(source, tmp_path / "narrow", dtype, narrow)
    twin = with_scales(source, tmp_path / "wide", "F32", lambda values: widen(narrow(values)))
    expected = logits(twin)
    assert_same_bits(logits(folder), expected)
    assert_same_bits(logits(folder, expert_cache=0), expected)
    Conversion(folder, Settings(bits=32)).write(tmp_path / "out", lambda done: None)
    assert_same_bits(logits(tmp_path / "out"), expected)


def test_without_a_temporary_folder_the_error_says_so(golden, tmp_path, monkeypatch):
    folder = with_scales(
        golden / "glm-tiny/fp8", tmp_path / "narrow", "BF16", NARROWINGS["BF16"][0]
    )
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(CheckpointError, match=r"FP8 scales cannot be written.*TMPDIR"):
        logits(folder)
