"""Turns the Metal kernels into Slang, by substitutions that keep line numbers.

csrc/gpu/vulkan/slang defines the names that the result uses. docs/extending.md has the subset.
"""

import re
from dataclasses import dataclass

from translate_metal import (
    KERNEL,
    THREADGROUP_ARRAY,
    Buffer,
    Kernel,
    TranslationError,
    parse_kernels,
    substitute,
)

TYPE = r"\w+(?:<\w+>)?"
STRUCT = re.compile(r"^(?:template <uint (\w+)>\n)?struct (\w+) \{(.*?)^\};", re.M | re.S)
FIELD = re.compile(r"(\w+) (\w+)((?:\s*\[[^\]]+\])*);")
CONSTANT = re.compile(r"^(?:constant|static const) uint (\w+) =([^;{]+);", re.M)
FUNCTION = re.compile(r"^\w[^\n(={]*?(\w+)(?:<[^\n(]*>)?\([^{;]*\{\n(.*?)^\}", re.M | re.S)
# A local name for part of a thread's variable, and the rest of its block.
ALIAS = re.compile(r"^( +)thread [^=\n(]+[&*] (\w+) = ([^;\n]+);((?:\n(?:\1.*|#.*)?)*)", re.M)
SCALAR_WORDS = {"float": 1, "uint": 1, "uint2": 2, "ulong": 2, "float4": 4, "uint4": 4}
# Where the arguments name a format, for which a pipeline is then made.
FORMAT_FIELDS = {"CbMatrix": "format", "CbPages": "type"}


def _generic(found: re.Match[str]) -> str:
    parameters = re.sub(r"(uint|bool) (\w+)", r"let \2 : \1", found[1]).replace("typename ", "")
    return f"\n{found[2]}<{parameters}>"


def _aliased(found: re.Match[str]) -> str:
    return ALIAS.sub(_aliased, re.sub(rf"(?<![.\w]){found[2]}\b", found[3], found[4]))


def _stored(name: str) -> str:
    """The type that stands for one in threadgroup memory."""
    return name if name in SCALAR_WORDS else f"Shared{name}"


def _sizes(shape: str) -> list[str]:
    return [f"({size})" for size in re.findall(r"\[([^\]]+)\]", shape)]


def _pointer(element: str, shape: str, at: str) -> tuple[str, str]:
    """The type and the value that stand for an array in threadgroup memory."""
    _, *cols = _sizes(shape)
    kind = f"{'SharedRows' if cols else 'Shared'}<{_stored(element)}>"
    return kind, f"{kind}({', '.join([at, *cols])})"


RULES = [
    (r"^(#include <metal_stdlib>|using namespace metal;)", ""),
    (r"\[\[\w+(\(\d+\))?\]\]", ""),
    (r"^ *#pragma unroll$", "[unroll]"),
    (r"^ *#pragma unroll 1$", "[loop]"),
    (r"^ *#pragma unroll.*", ""),
    # A kernel meets one format, so a driver can drop the others before it inlines anything.
    (r"\b(args\.)?(matrix\.format|pages\.type)\b", "kOwnFormat"),
    (r"(?<!uint )\bcb_hidden_zero\(\)", "hidden_zero"),
    (r"\b(out|matrix)\b", r"\1_"),  # Slang's own words
    (r"\b(fma|min|max|sqrt)\(", r"msl_\1("),
    (r"^(inline|kernel) ", ""),
    (r"^constant\b", "static const"),
    (r"\breinterpret_cast<device (?:const )?(\w+)\*>", r"device_cast<\1>"),
    (r"\bdevice (const )?", ""),
    (r"\bconstant (\w+)& ", r"\1 "),
    (r"\b(?:constant|thread const) (\w+)\* (\w+)", r"\1 \2[]"),
    (r"\bthread (\w+)\* (\w+)", r"inout \1 \2[]"),
    (r"\bthread const ([^&\n]+)& ", r"\1 "),
    (r"\bthread ([^&\n]+)& ", r"inout \1 "),
    (r"\*\) \{\}", "* place) {}"),
]
THREADGROUP_RULES = [
    (rf"\breinterpret_cast<threadgroup (?:const )?({TYPE})\*>", "threadgroup_cast<{}>"),
    (rf"\bthreadgroup (?:const )?({TYPE})\*", "Shared<{}>"),
    (rf"\bthreadgroup (?:const )?({TYPE})&", "{}"),
]


@dataclass(frozen=True)
class Entry:
    kernel: Kernel
    arguments: str  # the name of their struct
    format_field: str | None
    arena_words: int
    calls: frozenset[str]  # every name that it may reach

    @property
    def shuffles(self) -> bool:
        return any(name.startswith("simd_shuffle") for name in self.calls)

    @property
    def has_tiles(self) -> bool:
        return bool(self.calls & {"cb_multiply_add", "cb_multiply_tile"})

    @property
    def has_device_barrier(self) -> bool:
        return "mem_device" in self.calls

    @property
    def exchange_words(self) -> int:
        """For each thread, where the lanes of a simdgroup must meet in memory."""
        return 7 if "cb_multiply_tile" in self.calls else 2 if self.shuffles else 0


class Translation:
    """`prelude` is Slang already, and `code` is Metal without comments."""

    def __init__(self, prelude: str, code: str) -> None:
        self._structs = {found[2]: found for found in STRUCT.finditer(code)}
        self._viewed: dict[str, str] = {}
        self._constants: dict[str, int] = {}
        for name, value in CONSTANT.findall(prelude + code):
            if name.startswith("cb_"):
                self._constants[name] = self._evaluate(value)
        self._uses: dict[str, set[str]] = {}
        for name, body in FUNCTION.findall(prelude + code):
            self._uses.setdefault(name, set()).update(re.findall(r"\w+", body))
        self._arena_words: dict[str, int] = {}

        text = KERNEL.sub(self._place_arrays, code)
        text = ALIAS.sub(_aliased, text)
        for pattern, form in THREADGROUP_RULES:
            text = re.sub(pattern, lambda found, form=form: form.format(self._view(found[1])), text)
        text = re.sub(r"^template <(.*)>\n(struct \w+|inline [^(]*\w)", _generic, text, flags=re.M)
        self.entries = [self._entry(kernel) for kernel in parse_kernels(code)]
        views = substitute("".join(self._viewed.values()), [(r"\bout\b", "out_")])
        own = "".join(_entry_point(entry) for entry in self.entries)
        self.text = f'{prelude}{substitute(text, RULES)}#line 1 "entries"\n{views}{own}'

    def _evaluate(self, expression: str) -> int:
        python = re.sub(r"\b(0x[\dA-F]+|\d+)u\b", r"\1", " ".join(expression.split()))
        python = re.sub(r"\(([^()?]+)\?([^():]+):([^()]+)\)", r"(\2 if \1 else \3)", python)
        return int(eval(python.replace("/", "//"), {}, self._constants))

    def _words(self, element: str, shape: str = "") -> str:
        """An expression. Fields have no padding between them, so put the widest first."""
        if element in SCALAR_WORDS:
            own = str(SCALAR_WORDS[element])
        else:
            fields = FIELD.findall(self._structs[element][3])
            own = f"({' + '.join(self._words(kind, shape) for kind, _, shape in fields)})"
        return " * ".join([own, *_sizes(shape)])

    def _view(self, kind: str) -> str:
        """Defines what stands for the type in threadgroup memory, and returns its name."""
        name = kind.partition("<")[0]
        if name not in SCALAR_WORDS and name not in self._viewed:
            parameter, _, body = self._structs[name].groups()
            properties, at = "", "at"
            for element, field, shape in FIELD.findall(body):
                own, value = self._view(element), f"{self._view(element)}.read({at})"
                setter = f"[nonmutating] set {{ newValue.write({at}); }}"
                if shape:
                    (own, value), setter = _pointer(element, shape, at), ""
                properties += f"  property {own} {field} {{ get {{ return {value}; }} {setter} }}\n"
                at += f" + {self._words(element, shape)}"
            self._viewed[name] = f"""
struct Shared{name}{f"<let {parameter} : uint>" if parameter else ""} : IStored {{
  uint at;
  static const uint words = {self._words(name)};
  static This read(uint at) {{ return This(at); }}
  void write(uint at) {{}}
{properties}}}
"""
        return _stored(kind)

    def _place_arrays(self, kernel: re.Match[str]) -> str:
        used = 0

        def place(array: re.Match[str]) -> str:
            nonlocal used
            self._view(array["type"])
            kind, value = _pointer(array["type"], array["shape"], str(used))
            used += (self._evaluate(self._words(array["type"], array["shape"])) + 3) // 4 * 4
            return f"{kind} {array['name']} = {value};"

        text = THREADGROUP_ARRAY.sub(place, kernel[0])
        self._arena_words[kernel["name"]] = used
        return text

    def _entry(self, kernel: Kernel) -> Entry:
        arguments = kernel.buffers[0]
        if arguments is None or arguments.written or not arguments.by_reference:
            raise TranslationError(f"{kernel.name}: buffer(0) must be `constant T&`")
        first, name, _ = FIELD.findall(self._structs[arguments.type][3])[0]
        field = f"{name}.{FORMAT_FIELDS[first]}" if first in FORMAT_FIELDS else None
        calls, new = set[str](), {kernel.name}
        while new:
            calls |= new
            new = {used for name in new for used in self._uses.get(name, ())} - calls
        words = self._arena_words[kernel.name]
        return Entry(kernel, arguments.type, field, words, frozenset(calls))


def _entry_point(entry: Entry) -> str:
    name = entry.kernel.name
    record = f"Record<{entry.arguments}, {len(entry.kernel.buffers) - 1}>"
    values = [
        p.format(group="group.y * kGridWidth + group.x", thread="id")
        if not isinstance(p, Buffer)
        else f"({p.type}*){name}_record.addresses[{p.index - 1}]"
        if p.index
        else f"{name}_record.arguments"
        for p in entry.kernel.parameters
    ]
    return f"""
[vk::binding(0, 0)] ConstantBuffer<{record}, ScalarDataLayout> {name}_record;
[numthreads(kThreads, 1, 1)]
void {name}_entry(uint3 group : SV_GroupID, uint id : SV_GroupIndex) {{
  keep_division();
  keep_flushes();
  hidden_zero = group.z;
  {"begin_shuffling_kernel" if entry.shuffles else "begin_kernel"}(id);
  {name}({", ".join(values)});
  {"end_shuffling_kernel();" if entry.shuffles else ""}
}}
"""
