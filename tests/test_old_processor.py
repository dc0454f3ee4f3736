"""Nothing is compiled for the build machine alone."""

import os
import platform
import shutil
import subprocess
import sys

import pytest

import colibri_py

QEMU = shutil.which("qemu-x86_64")

PROGRAM = """
import sys
import colibri_py
assert colibri_py.ops.instruction_sets() == ["portable"]
for bits in (4, 8, 16):
    colibri_py.load(sys.argv[1], backend="cpu", bits=bits).logits(range(5))
model = colibri_py.load(sys.argv[1], backend="cpu", bits=4, exact=True, expert_cache=0)
sys.stdout.buffer.write(model.logits(range(5)).tobytes())
"""


@pytest.mark.skipif(not QEMU or platform.machine() != "x86_64", reason="needs qemu-x86_64")
def test_a_processor_without_avx_or_fma_gives_the_same_bits(tiny_k3):
    python = [QEMU, "-cpu", "Nehalem", sys.executable, "-c"]
    if "OPENBLAS_CORETYPE" in os.environ and subprocess.run([*python, "import numpy"]).returncode:
        pytest.skip("OPENBLAS_CORETYPE gives NumPy kernels that such a processor cannot run")
    command = [*python, PROGRAM, tiny_k3]
    emulated = subprocess.run(command, capture_output=True, timeout=240, check=False)
    assert emulated.returncode == 0, emulated.stderr.decode()
    with colibri_py.load(tiny_k3, backend="cpu", bits=4, exact=True) as model:
        assert emulated.stdout == model.logits(range(5)).tobytes()
