"""Turns the Metal kernels into a string to embed, into CUDA, or into C++ for the emulator.

The kernels keep to a subset of the language in which a few substitutions are enough. Every
substitution keeps line numbers, so compilers and sanitizers point into the Metal files.
"""

import argparse
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

INCLUDE = re.compile(r'#include\s+"([^"]+)"')
STRING_OR_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
KERNEL = re.compile(
    r"^kernel\s+void\s+(?P<name>\w+)\s*\((?P<parameters>[^{]*)\)\s*\{(?P<body>.*?)^\}",
    re.MULTILINE | re.DOTALL,
)
BUFFER = re.compile(
    r"(?P<qualifiers>(?:(?:const|constant|device)\s+)+)(?P<type>\w+)\s*(?P<sigil>[*&])\s*\w+\s*"
    r"\[\[buffer\((?P<index>\d+)\)\]\]"
)
POSITION = re.compile(r"(?:uint|ushort)\s+\w+\s*\[\[(?P<attribute>\w+)\]\]")
THREADGROUP_ARRAY = re.compile(
    r"\bthreadgroup +(?P<type>\w+) +(?P<name>\w+)(?P<shape>(?:\[[^\]\n]+\])+);"
)
POSITIONS = {
    "threadgroup_position_in_grid": "{group}",
    "thread_index_in_threadgroup": "{thread}",
    "thread_index_in_simdgroup": "{thread} % 32",
    "simdgroup_index_in_threadgroup": "simdgroup_of({thread})",
}
AWAIT = "cb_await_inputs()"
# CUDA has headers in their place.
METAL_ONLY = [
    "instructions.metal",
    "matrix_units.metal",
    "register_tiles.metal",
    "tile_sizes.metal",
]
# The most threads of a group, and the groups that a multiprocessor is to hold, which sets the
# registers of a thread. Left to itself, ptxas saves them by issuing a kernel's loads one at a time.
LAUNCH_BOUNDS = {
    "cb_half_product": (128, 8),
    "cb_half_product_of_blocks": (128, 6),
    "cb_narrow_product": (256, 3),
    "cb_small_matrix_product": (128, 4),
    "cb_small_matrix_product_of_blocks": (128, 4),
    "cb_strip_attend": (128, 3),
}
USUAL_BOUNDS = (256, 2)
# On Metal each kernel gets this opening, which csrc/gpu/metal/commands.h explains.
PORTION_STRUCT = "struct CbPortion { uint number; uint first_group; };"
PORTION_PARAMETERS = (
    ", device const uint* cb_finished [[buffer(29)]], constant CbPortion& cb_portion [[buffer(30)]]"
)
PORTION_GUARD = " if (cb_finished[0] != cb_portion.number) { return; }"
PORTION_END = """kernel void cb_finish_portion(device uint* finished [[buffer(29)]],
    constant CbPortion& portion [[buffer(30)]], uint id [[thread_index_in_threadgroup]]) {
  if (id == 0 && finished[0] == portion.number) {
    finished[0] = portion.number + 1;
  }
}
"""
GROUP_PARAMETER = re.compile(r"(\w+)\s*\[\[threadgroup_position_in_grid\]\]")
# Applied last, for both compilers.
TO_CPP = [
    (r"^(#include <metal_stdlib>|using namespace metal;)", ""),
    (r"\[\[\w+(\(\d+\))?\]\]", ""),
    (r"\bconstant\b", "const"),
    (r"\b(device|thread|threadgroup)\b(?=\s)", ""),
    (r"\bchar\b", "schar"),  # Metal's is signed; that of C++ depends on the processor
]


class TranslationError(Exception):
    """The text is outside the subset."""


@dataclass(frozen=True)
class Buffer:
    index: int
    type: str
    written: bool
    by_reference: bool

    @property
    def pointer(self) -> str:
        return f"{self.type}*" if self.written else f"const {self.type}*"


@dataclass(frozen=True)
class Kernel:
    name: str
    parameters: list[Buffer | str]  # a string is one of the values of POSITIONS
    arrays: list[str]  # names of those in threadgroup memory
    awaits_inputs: bool  # at a place of its own choice

    @property
    def buffers(self) -> list[Buffer | None]:
        """By index, with None in the gaps."""
        used = {p.index: p for p in self.parameters if isinstance(p, Buffer)}
        return [used.get(index) for index in range(max(used, default=-1) + 1)]


def flatten(path: Path | str, without: Iterable[str] = ()) -> str:
    """The file with its quoted includes in place, each once. Files are named from its folder."""
    root = Path(path).resolve()
    seen = {root, *(root.parent / name for name in without)}

    def expand(file: Path) -> list[str]:
        name = os.path.relpath(file, root.parent)
        lines = [f'#line 1 "{name}"']
        for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), start=1):
            include = INCLUDE.match(line)
            if include is None:
                lines.append(line)
                continue
            included = (file.parent / include[1]).resolve()
            if included not in seen:
                seen.add(included)
                lines += expand(included)
            lines.append(f'#line {number + 1} "{name}"')
        return lines

    return "\n".join(expand(root)) + "\n"


def without_comments(text: str) -> str:
    return STRING_OR_COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)


def substitute(text: str, rules: list[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    return text


def parse_parameter(kernel: str, text: str) -> Buffer | str:
    if buffer := BUFFER.fullmatch(text):
        return Buffer(
            index=int(buffer["index"]),
            type=substitute(buffer["type"], TO_CPP),
            written=buffer["qualifiers"].split() == ["device"],
            by_reference=buffer["sigil"] == "&",
        )
    position = POSITION.fullmatch(text)
    if position is None or position["attribute"] not in POSITIONS:
        raise TranslationError(f"{kernel}: cannot translate the parameter `{text}`")
    return POSITIONS[position["attribute"]]


def parse_kernels(code: str) -> list[Kernel]:
    kernels = []
    for found in KERNEL.finditer(code):
        name = found["name"]
        parameters = [parse_parameter(name, p.strip()) for p in found["parameters"].split(",")]
        arrays = [array["name"] for array in THREADGROUP_ARRAY.finditer(found["body"])]
        # Stripped of its address space, any other such variable would silently become private.
        if len(re.findall(r"^\s*threadgroup\s[^*&;[]*[;=[]", found["body"], re.M)) != len(arrays):
            raise TranslationError(f"{name}: declare threadgroup memory as `threadgroup T a[N];`")
        kernels.append(Kernel(name, parameters, arrays, AWAIT in found["body"]))
    if not kernels or len(kernels) != len(re.findall(r"^\s*kernel\s", code, re.MULTILINE)):
        raise TranslationError("need kernels that start with `kernel void` and end at column 0")
    return kernels


def call(kernel: Kernel, group: str, thread: str, *first: str) -> str:
    """A call of the kernel, from where the pointers `buffer0`, `buffer1`, ... are in scope."""
    arguments = [
        f"{'*' if p.by_reference else ''}buffer{p.index}"
        if isinstance(p, Buffer)
        else p.format(group=group, thread=thread)
        for p in kernel.parameters
    ]
    return f"{kernel.name}({', '.join([*first, *arguments])});"


def in_portions(kernel: re.Match[str]) -> str:
    group = GROUP_PARAMETER.search(kernel["parameters"])
    opening = PORTION_GUARD + (f" {group[1]} += cb_portion.first_group;" if group else "")
    text, start = kernel.string, kernel.start()
    head = text[start : kernel.end("parameters")] + PORTION_PARAMETERS
    return (
        head
        + text[kernel.end("parameters") : kernel.start("body")]
        + opening
        + kernel["body"]
        + "}"
    )


def to_embedded(text: str) -> str:
    code = without_comments(text)
    names = "".join(f'"{kernel.name}", ' for kernel in parse_kernels(code))
    code = code.replace("using namespace metal;", f"using namespace metal; {PORTION_STRUCT}", 1)
    text = KERNEL.sub(in_portions, code) + PORTION_END
    return f"""namespace colibri::gpu {{
extern const char kMetalSource[] = R"metal({text})metal";
extern const char* const kMetalKernelNames[] = {{{names}nullptr}};
}}
"""


def cuda_entry(kernel: Kernel) -> str:
    arguments, *bindings = kernel.buffers or [None]
    if arguments is None or arguments.written or not arguments.by_reference:
        raise TranslationError(f"{kernel.name}: buffer(0) must be `constant T&`")
    parameters = ["bool independent", f"const __grid_constant__ {arguments.type} arguments"]
    # Not __restrict__, which would let a load move above the wait for the launch that writes it.
    parameters += [f"{b.pointer} buffer{b.index}" if b else "const void*" for b in bindings]
    signature = f"{kernel.name}_entry({', '.join(parameters)})"
    bounds = LAUNCH_BOUNDS.get(kernel.name, USUAL_BOUNDS)
    return f"""__global__ void __launch_bounds__{bounds} {signature} {{
  const auto* buffer0 = &arguments;
  {"" if kernel.awaits_inputs else "await_inputs(independent);"}
  {call(kernel, "blockIdx.x", "threadIdx.x", "independent")}
  end_launch(independent);
}}
"""


def to_cuda(text: str) -> str:
    code = without_comments(text)
    kernels = parse_kernels(code)
    rules = [
        (r"^kernel\s+void\s+\w+\s*\(", r"\g<0>bool independent, "),
        (re.escape(AWAIT), "await_inputs(independent)"),
        (r"^(kernel|inline)\b", "__device__ __forceinline__"),
        (r"^constant(?= +\w+ +\w+\[)", "__device__ const"),
        (r"^constant\b", "constexpr"),
        (r"\breinterpret_cast(?=<device\b)", "device_cast"),
        (THREADGROUP_ARRAY.pattern, r"__shared__ \g<type> \g<name>\g<shape>;"),
    ]
    entries = "".join(cuda_entry(kernel) for kernel in kernels)
    rows = "".join(f'    describe("{k.name}", msl::{k.name}_entry),\n' for k in kernels)
    return f"""#include "gpu/cuda/instructions.h"
#include "gpu/cuda/kernels.h"
#include "gpu/cuda/matrix_units.h"
#include "gpu/cuda/msl_cuda.h"
#include "gpu/cuda/overlap.h"
#include "gpu/cuda/tile_sizes.h"
namespace msl {{
{substitute(code, rules + TO_CPP)}#line 1 "entries"
{entries}}}
std::vector<colibri::gpu::cuda::Kernel> colibri::gpu::cuda::compiled_kernels() {{
  return {{
{rows}  }};
}}
"""


def hoist_threadgroup_arrays(kernel: re.Match[str]) -> str:
    """Makes each a variable of the file, which all fibers share and a sanitizer fences."""
    storage = kernel["name"] + r"_shared_\g<name>"
    declarations = "".join(
        array.expand(rf"static \g<type> {storage}\g<shape>; ")
        for array in THREADGROUP_ARRAY.finditer(kernel["body"])
    )
    function = THREADGROUP_ARRAY.sub(rf"auto& \g<name> = {storage};", kernel[0])
    return declarations + "inline" + function.removeprefix("kernel")


def host_row(kernel: Kernel) -> str:
    """The kernel's emulator::KernelInfo."""
    pointers = "".join(
        f"    auto* buffer{b.index} = static_cast<{b.pointer}>(bindings[{b.index}]);\n"
        for b in kernel.buffers
        if b is not None
    )
    buffers = ", ".join(
        f"{{true, {str(b.written).lower()}, sizeof({b.type}), alignof({b.type})}}" if b else "{}"
        for b in kernel.buffers
    )
    arrays = [f"{kernel.name}_shared_{name}" for name in kernel.arrays]
    return f"""{{"{kernel.name}",
  [](void* const* bindings, emulator::ThreadPosition position) {{
{pointers}    {call(kernel, "position.group", "position.thread")}
  }},
  {{{buffers}}},
  {" + ".join(f"sizeof({array})" for array in arrays) or 0},
  [] {{ {"".join(f"poison({array}); " for array in arrays)}}}}},
"""


def to_host(text: str) -> str:
    code = without_comments(text)
    kernels = parse_kernels(code)
    rules = [(r"^ *#pragma unroll.*", ""), (r"^constant\b", "constexpr")]
    code = substitute(KERNEL.sub(hoist_threadgroup_arrays, code), rules + TO_CPP)
    return f"""#include "msl_host.h"
namespace msl {{
{code}#line 1 "entries"
const emulator::KernelInfo kKernels[] = {{
{"".join(host_row(kernel) for kernel in kernels)}}};
}}
extern "C" const emulator::KernelTable* colibri_kernel_table() {{
  static const emulator::KernelTable table{{msl::kKernels, {len(kernels)}}};
  return &table;
}}
"""


def main() -> None:
    targets = {"embed": to_embedded, "cuda": to_cuda, "host": to_host}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=targets)
    parser.add_argument("input", type=Path)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    try:
        text = flatten(options.input, METAL_ONLY if options.target == "cuda" else ())
        translated = targets[options.target](text)
        options.output.write_text(translated, encoding="utf-8")
    except (TranslationError, OSError) as error:
        sys.exit(f"{options.input}: {error}")


if __name__ == "__main__":
    main()
