"""Compiles the Metal kernels to SPIR-V, and writes the table of csrc/gpu/vulkan/shaders.h."""

import argparse
import os
import sys
from array import array
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from metal_to_slang import Entry, Translation
from slang import CompileError, compile_entries
from spirv import finish
from translate_metal import TranslationError, flatten, without_comments

ROOT = Path(__file__).resolve().parent.parent
PRELUDE = ROOT / "csrc/gpu/vulkan/slang"
COMMON = ["language", "rounding", "threadgroup", "simdgroup", "register_tiles", "probe"]
METAL_ONLY = ["matrix_units.metal", "register_tiles.metal"]
MOST_SHARES = 8  # of a target's kernels; each takes a second to read the source


@dataclass(frozen=True)
class Target:
    """Some kernels, compiled in one way."""

    variant: str  # as the C++ enumeration has it
    with_tiles: bool  # the kernels that have them, or the others
    files: tuple[str, str]
    profile: str = "spirv_1_5"
    # With only a hint, NVIDIA's driver keeps arrays in memory, and a matrix product is eight times
    # as slow. With plain tiles, Slang takes minutes to unroll one.
    unrolling: str = "[unroll]"


TARGETS = [
    Target("Matrices", True, ("trusting", "matrix_tiles"), "spirv_1_6", "[ForceUnroll]"),
    Target("Careful", False, ("careful", "plain_tiles")),
    Target("Plain", False, ("trusting", "plain_tiles"), unrolling="[ForceUnroll]"),
    Target("Plain", True, ("trusting", "plain_tiles")),
]


@dataclass(frozen=True)
class Shader:
    name: str
    variant: str
    words: list[int]
    needs: str  # the fields of the C++ struct after `words`


def needs_of(entry: Entry) -> str:
    bindings = entry.kernel.buffers[1:]
    written = sum(1 << index for index, buffer in enumerate(bindings) if buffer and buffer.written)
    offset = f"offsetof({entry.arguments}, {entry.format_field})" if entry.format_field else -1
    sizes = f"{len(bindings)}, {written}, {4 * entry.arena_words}, {4 * entry.exchange_words}"
    return f"sizeof({entry.arguments}), {sizes}, {offset}"


def build(target: Target, share: int, shares: int) -> list[Shader]:
    files = [PRELUDE / f"{name}.slang" for name in (*COMMON, *target.files)]
    prelude = without_comments("".join(map(flatten, files)))
    code = without_comments(flatten(ROOT / "metal/library.metal", METAL_ONLY))
    translation = Translation(prelude, code)
    wanted = [
        (
            entry.kernel.name,
            (entry.arena_words, entry.exchange_words, entry.has_device_barrier),
            needs_of(entry),
        )
        for entry in translation.entries
        if entry.has_tiles == target.with_tiles
    ]
    if target.with_tiles:
        wanted.append(("cb_probe", (0, 0, False), "4, 2, 2, 0, 0, -1"))
    wanted = wanted[share::shares]
    entries = [f"{name}_entry" for name, _, _ in wanted]
    source = translation.text.replace("[unroll]", target.unrolling)
    modules = compile_entries(source, entries, target.profile)
    return [
        Shader(name, target.variant, finish(module, *memory), needs)
        for (name, memory, needs), module in zip(wanted, modules, strict=True)
    ]


def build_all() -> list[Shader]:
    shares = min(MOST_SHARES, max(1, (os.cpu_count() or 1) // len(TARGETS)))
    with ProcessPoolExecutor() as pool:
        jobs = [pool.submit(build, target, i, shares) for target in TARGETS for i in range(shares)]
        shaders = [shader for job in jobs for shader in job.result()]
    return sorted(shaders, key=lambda shader: (shader.name, shader.variant))


def table(shaders: list[Shader]) -> str:
    arrays = "".join(
        f"const std::uint32_t k{index}[] = {{{','.join(map(str, shader.words))}}};\n"
        for index, shader in enumerate(shaders)
    )
    rows = "".join(
        f'    {{"{shader.name}", Variant::k{shader.variant}, k{index}, {shader.needs}}},\n'
        for index, shader in enumerate(shaders)
    )
    return f"""#include <cstddef>
#include "gpu/encoder.h"
#include "gpu/vulkan/shaders.h"
namespace colibri::gpu::vulkan {{
namespace {{
{arrays}const Shader kShaders[] = {{
{rows}}};
}}
std::span<const Shader> shaders() {{ return kShaders; }}
}}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--modules", type=Path, help="a folder to write each module to as well")
    options = parser.parse_args()
    try:
        shaders = build_all()
    except (TranslationError, CompileError) as error:
        sys.exit(str(error))
    options.output.write_text(table(shaders), encoding="utf-8")
    if options.modules:
        options.modules.mkdir(parents=True, exist_ok=True)
        for shader in shaders:
            file = options.modules / f"{shader.name}.{shader.variant.lower()}.spv"
            file.write_bytes(array("I", shader.words).tobytes())


if __name__ == "__main__":
    main()
