"""The backends that tests run on: the CPU's instruction sets, and each GPU that starts here.

COLIBRI_REQUIRE_BACKEND names GPU backends, separated by commas, whose absence fails the suite.
A software Vulkan device compiles slowly, so it is used only if that variable names vulkan.
"""

import os
from functools import partial

import pytest

from colibri_py import _native, ops
from colibri_py.errors import DeviceError
from colibri_py.runtime.backend import gpu_backend
from colibri_py.runtime.vulkan import real_gpus

GPU_NAMES = ("metal", "cuda", "vulkan")
REQUIRED = [name for name in os.environ.get("COLIBRI_REQUIRE_BACKEND", "").split(",") if name]


def _why_missing(name):
    try:
        if name == "vulkan" and name not in REQUIRED:
            real_gpus()
        gpu_backend(name, exact=True)
    except DeviceError as error:
        return f"the {name} backend does not start: {error}"
    return None


WHY_MISSING = {name: reason for name in GPU_NAMES if (reason := _why_missing(name))}
STARTED_GPUS = [name for name in GPU_NAMES if name not in WHY_MISSING]

for _name in REQUIRED:
    if _name not in STARTED_GPUS:
        _reason = WHY_MISSING.get(_name, f"the GPU backends are {GPU_NAMES}")
        raise RuntimeError(f"COLIBRI_REQUIRE_BACKEND has {_name}, but {_reason}")

# Each maker takes `exact` and returns a Backend.
BACKEND_MAKERS = {
    **{
        f"cpu-{name}": partial(ops.cpu_backend, threads=2, instruction_set=name)
        for name in ops.instruction_sets()
    },
    **{name: partial(gpu_backend, name) for name in STARTED_GPUS},
}

# What each needs beyond the one before it, as /proc/cpuinfo spells it.
X86_FLAGS = {
    "avx2": {"avx2", "fma", "f16c"},
    "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"},
    "amx": {"avx512_bf16", "amx_tile", "amx_bf16"},
}


def needs_instruction_set(name):
    missing = name not in ops.instruction_sets()
    return pytest.mark.skipif(missing, reason=f"this processor or build has no {name}")


each_instruction_set = pytest.mark.parametrize(
    "instruction_set",
    [
        pytest.param(name, marks=needs_instruction_set(name))
        for name in dict.fromkeys([*ops.instruction_sets(), *X86_FLAGS])
    ],
)


def needs_gpu(name):
    return pytest.mark.skipif(name in WHY_MISSING, reason=WHY_MISSING.get(name, ""))


def needs_card(name):
    is_card = name in STARTED_GPUS and not gpu_backend(name).uses_host_memory
    reason = WHY_MISSING.get(name, f"the {name} backend has no memory of its own here")
    return pytest.mark.skipif(not is_card, reason=reason)


CARDS = ["pretended", *(pytest.param(name, marks=needs_card(name)) for name in ("cuda", "vulkan"))]

needs_standin = pytest.mark.skipif(
    "metal" in WHY_MISSING or not _native.metal_is_emulated(),
    reason="needs the emulated metal backend: build with COLIBRI_METAL_STANDIN=ON",
)
each_gpu = pytest.mark.parametrize(
    "gpu", [pytest.param(name, marks=needs_gpu(name)) for name in GPU_NAMES]
)


def canonical_backend():
    """The plainest backend, whose bits all others must give in exact arithmetic."""
    return ops.cpu_backend(exact=True, threads=1, instruction_set="portable")


def kernels_left_out(backend):
    """Those for which this GPU has too little threadgroup memory, so that others stand in."""
    return {name for name, fact in backend.facts().items() if fact.startswith("left out")}


def require_both_tiles(backend):
    if "cb_matrix_product" in kernels_left_out(backend):
        pytest.skip("this GPU has too little threadgroup memory for the large tile")
