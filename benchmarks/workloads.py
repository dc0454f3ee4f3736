"""What is timed, and which of llama.cpp's quantizations stand against ours."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

Phase = Literal["prefill", "decode"]
PHASES: tuple[Phase, ...] = ("prefill", "decode")


@dataclass(frozen=True)
class Workload:
    name: str
    peer_types: dict[int, tuple[str, ...]]  # for each --bits; the fastest type counts
    quantize_flags: tuple[str, ...] = ()
    convert_note: str = ""

    def gguf(self, folder: Path, peer_type: str) -> Path:
        return folder / f"{self.name}-{peer_type}.gguf"

    def gguf_instructions(self, model: Path, folder: Path, peer_type: str) -> str:
        source, target = str(self.gguf(folder, "BF16")), str(self.gguf(folder, peer_type))
        if self is OLMOE:
            return f"{target} is missing. Make it with `python -m benchmarks.make_olmoe_gguf`."
        pure = [] if peer_type == "Q4_K_M" else ["--pure"]  # Q4_K_M is by definition a mixture
        convert = ["convert_hf_to_gguf.py", str(model), "--outtype", "bf16", "--outfile", source]
        quantize = ["llama-quantize", *pure, *self.quantize_flags, source, target, peer_type]
        return (
            f"{target} is missing. Make it with llama.cpp's tools:\n"
            f"  python {shlex.join(convert)}\n  {shlex.join(quantize)}\n{self.convert_note}"
        ).rstrip()


GRANITE_ID = "ibm-granite/granite-3.1-1b-a400m-instruct"

GRANITE = Workload(
    name="granite",
    peer_types={8: ("Q8_0",), 4: ("Q4_0", "Q4_K_M")},
)

OLMOE = Workload("olmoe", {})

_KEEP_EXPERTS = "--tensor-type", "exps=mxfp4"  # both engines keep the experts as stored


def _no_tokenizer(converter: str) -> str:
    return (
        f"There is no tokenizer, so first let the converter's {converter}.set_vocab do only\n"
        '  self.gguf_writer.add_tokenizer_model("none")'
    )


SLICE = Workload("slice", {8: ("Q8_0",), 4: ("Q4_0",)}, _KEEP_EXPERTS, _no_tokenizer("KimiK3Model"))

# Named as `benchmarks.make_layers` names them.
_SIZE_NOTE = '\n  self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])'
GPT_OSS = Workload(
    "gpt-oss", {4: ("Q4_0",)}, _KEEP_EXPERTS, _no_tokenizer("GptOssModel") + _SIZE_NOTE
)
QWEN = Workload(
    "qwen3.5",
    {4: ("Q4_0",)},
    convert_note=f"{_no_tokenizer('Qwen3_5MoeTextModel')}{_SIZE_NOTE}\nConvert with --no-mtp.",
)


class Sizes(NamedTuple):
    """Tokens: untimed ones first, then the prompt, then the decode steps."""

    prompt: int
    new: int
    depth: int = 0

    def only(self, phase: Phase) -> "Sizes":
        """We decode after the prompt, so a peer must start at the same depth."""
        if phase == "prefill":
            return Sizes(self.prompt, 0, self.depth)
        return Sizes(0, self.new, self.depth + self.prompt)


@dataclass(frozen=True, eq=False)
class Case:
    """A row of the table."""

    title: str
    workload: Workload
    bits: int
    sizes: Sizes
    targets: dict[Phase, float]  # the phases to compare, each with its least ratio to llama.cpp
    repeats: int = 2  # timings within a turn
    options: tuple[str, ...] = ()  # for colibri
    backend: str = "cpu"
    file_type: str | None = None  # if all engines run one GGUF file, and `bits` only describes it

    @property
    def peer_types(self) -> tuple[str, ...]:
        return (self.file_type,) if self.file_type else self.workload.peer_types[self.bits]

    def peer_sizes(self, phase: Phase) -> Sizes:
        """Filling a deep context takes a peer minutes on a CPU, so one filling serves both phases.

        The peer then decodes without the prompt in its context, which favours it a little.
        """
        if self.backend == "cpu" and self.sizes.depth and len(self.targets) > 1:
            return self.sizes
        return self.sizes.only(phase)

    def on_gpu(self, backend: str) -> "Case":
        """With enough work to occupy a GPU, where the target is to be ahead."""
        sizes = self.sizes._replace(prompt=2048, new=128)
        ahead: dict[Phase, float] = dict.fromkeys(PHASES, 1)
        return replace(self, sizes=sizes, targets=ahead, repeats=5, options=(), backend=backend)


_USUAL: dict[Phase, float] = {"prefill": 2, "decode": 1.3}
_DEEP = Sizes(1, 32, 8191)
# Filled in chunks as long as the usual prompt, so that the two differ only in their caches.
_CHUNK = "--chunk", "512"

LAYER_CASES = {
    "gpt-oss": Case("gpt-oss-20b, 4 layers", GPT_OSS, 4, Sizes(512, 64), _USUAL),
    "gpt-oss-depth": Case(
        "gpt-oss-20b, 4 layers at depth 8,192", GPT_OSS, 4, Sizes(512, 64, 8192), _USUAL, 2, _CHUNK
    ),
    "qwen3.5": Case("Qwen3.5-35B-A3B, 4 layers", QWEN, 4, Sizes(512, 64), _USUAL),
    "qwen3.5-depth": Case(
        "Qwen3.5-35B-A3B, 4 layers at depth 8,192", QWEN, 4, Sizes(512, 64, 8192), _USUAL, 2, _CHUNK
    ),
}


def _same_file(title: str, workload: Workload, bits: int, file_type: str) -> Case:
    return Case(
        f"{title}, {file_type}", workload, bits, Sizes(512, 64), _USUAL, file_type=file_type
    )


GPU_CASES = LAYER_CASES | {"olmoe-q4_k_m": _same_file("OLMoE's shape", OLMOE, 4, "Q4_K_M")}

CASES = {
    "granite-q8_0": _same_file("Granite", GRANITE, 8, "Q8_0"),
    "granite-q4_k_m": _same_file("Granite", GRANITE, 4, "Q4_K_M"),
    "granite-8": Case("Granite", GRANITE, 8, Sizes(512, 64), _USUAL),
    "granite-4": Case("Granite", GRANITE, 4, Sizes(512, 64), _USUAL),
    "rows": Case("Granite, 4 rows", GRANITE, 4, Sizes(4, 16), {"prefill": 1.5, "decode": 1.3}, 8),
    "depth": Case("Granite at depth 8,192", GRANITE, 4, _DEEP, {"decode": 2}, 4, _CHUNK),
    "depth-8": Case(
        "Granite at depth 8,192, `--cache-bits 8`",
        GRANITE,
        4,
        _DEEP,
        {"decode": 2},
        4,
        (*_CHUNK, "--cache-bits", "8"),
    ),
    "long-prompt": Case(
        "Granite, a prompt of 5,120", GRANITE, 4, Sizes(5120, 1), {"prefill": 1}, 1
    ),
    "slice-8": Case("The slice", SLICE, 8, Sizes(128, 16), _USUAL),
    "slice-4": Case("The slice", SLICE, 4, Sizes(128, 16), _USUAL),
    **GPU_CASES,
}
