"""Compiles the Metal kernels to SPIR-V, and writes the table of csrc/gpu/vulkan/shaders.h."""

import argparse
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
TILE_CALLS = {"cb_multiply_add", "cb_multiply_tile"}
# Of simdgroup.slang and register_tiles.slang, for each thread. The first covers the count too.
SHUFFLE_BYTES, TILE_BYTES = 8, 24


@dataclass(frozen=True)
class Variant:
    name: str
    files: tuple[str, str]
    profile: str = "spirv_1_5"

    def has(self, entry: Entry) -> bool:
        """Tiles are for fast arithmetic, where the bits do not matter."""
        has_tiles = bool(entry.calls & TILE_CALLS)
        return {"Plain": True, "Matrices": has_tiles, "Unfused": not has_tiles}[self.name]


VARIANTS = [
    Variant("Plain", ("fused", "plain_tiles")),
    Variant("Matrices", ("fused", "matrix_tiles"), "spirv_1_6"),
    Variant("Unfused", ("unfused", "plain_tiles")),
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
    exchange = SHUFFLE_BYTES * entry.shuffles + TILE_BYTES * ("cb_multiply_tile" in entry.calls)
    offset = f"offsetof({entry.arguments}, {entry.format_field})" if entry.format_field else -1
    sizes = f"{len(bindings)}, {written}, {4 * entry.arena_words}, {exchange}"
    return f"sizeof({entry.arguments}), {sizes}, {offset}"


def build(variant: Variant) -> list[Shader]:
    files = [PRELUDE / f"{name}.slang" for name in (*COMMON, *variant.files)]
    prelude = without_comments("".join(map(flatten, files)))
    code = without_comments(flatten(ROOT / "metal/library.metal", METAL_ONLY))
    translation = Translation(prelude, code)
    wanted = [
        (entry.kernel.name, entry.arena_words, needs_of(entry))
        for entry in filter(variant.has, translation.entries)
    ]
    if variant.name != "Unfused":
        wanted.append(("cb_probe", 0, "0, 2, 2, 0, 0, -1"))
    entries = [f"{name}_entry" for name, _, _ in wanted]
    modules = compile_entries(translation.text, entries, variant.profile)
    return [
        Shader(name, variant.name, finish(module, arena_words), needs)
        for (name, arena_words, needs), module in zip(wanted, modules, strict=True)
    ]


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
        with ProcessPoolExecutor(len(VARIANTS)) as pool:
            shaders = [shader for built in pool.map(build, VARIANTS) for shader in built]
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
