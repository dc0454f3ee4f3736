"""What is timed, and which of llama.cpp's quantizations stand against ours."""

import shlex
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Workload:
    name: str
    prompt_tokens: int
    new_tokens: int
    peer_types: dict[int, tuple[str, ...]]  # for each --bits; the fastest type counts
    quantize_flags: tuple[str, ...] = ()
    convert_note: str = ""

    def gguf(self, folder: Path, peer_type: str) -> Path:
        return folder / f"{self.name}-{peer_type}.gguf"

    def gguf_instructions(self, model: Path, folder: Path, peer_type: str) -> str:
        source, target = str(self.gguf(folder, "BF16")), str(self.gguf(folder, peer_type))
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
    prompt_tokens=512,
    new_tokens=128,
    peer_types={8: ("Q8_0",), 4: ("Q4_0", "Q4_K_M")},
)

SLICE = Workload(
    name="slice",
    prompt_tokens=128,
    new_tokens=32,
    peer_types={8: ("Q8_0",), 4: ("Q4_0",)},
    quantize_flags=("--tensor-type", "exps=mxfp4"),  # both engines keep the experts as stored
    convert_note=(
        "The slice has no tokenizer, so first let the converter's KimiK3Model.set_vocab do only\n"
        '  self.gguf_writer.add_tokenizer_model("none")'
    ),
)
