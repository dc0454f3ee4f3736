"""Write OLMoE's shape as a GGUF file with random weights, in the mixture of types called Q4_K_M."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from benchmarks.make_olmoe import CONFIG, EXPERT_WIDTH, EXPERTS, LAYERS, VOCABULARY, WIDTH

_BLOCK = 256
_POOL = 1 << 16  # different blocks, from which a tensor's are drawn
_SUB_SCALE = 8
# What all tokens have in common must stay small beside their embeddings, or they would all take
# the same experts.
_OUTPUT_GAIN = 0.1


def _blocks(rng: np.random.Generator, kind: Type, deviation: float) -> NDArray[np.uint8]:
    """Evenly spread codes around zero."""
    pool = rng.integers(256, size=(_POOL, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    scale = deviation * 12**0.5 / (16 if kind == Type.Q4_K else 64) / _SUB_SCALE
    if kind == Type.Q4_K:
        pool[:, :4] = np.array([scale, 7.5 * scale], np.float16).view(np.uint8)
        pool[:, 4:16] = [_SUB_SCALE] * 8 + [_SUB_SCALE * 0x11] * 4
    else:
        pool[:, 192:208] = rng.choice([_SUB_SCALE, 256 - _SUB_SCALE], (_POOL, 16))
        pool[:, 208:] = np.array([scale], np.float16).view(np.uint8)
    return pool


def _tensors() -> Iterator[tuple[str, NDArray[Any], Type | None]]:
    rng = np.random.default_rng(0)

    def matrix(
        name: str, kind: Type, *shape: int, gain: float = 1
    ) -> tuple[str, NDArray[Any], Type]:
        picks = rng.integers(_POOL, size=(*shape[:-1], shape[-1] // _BLOCK))
        pool = _blocks(rng, kind, gain / shape[-1] ** 0.5)
        return name, pool.take(picks, axis=0).reshape(*shape[:-1], -1), kind

    ones = np.ones(WIDTH, np.float32)
    yield matrix("token_embd", Type.Q4_K, VOCABULARY, WIDTH, gain=WIDTH**0.5)
    yield matrix("output", Type.Q6_K, VOCABULARY, WIDTH)
    yield "output_norm", ones, None
    for index in range(LAYERS):
        # As llama-quantize has it: the first and the last eighth, and every third layer between.
        inner = index - LAYERS // 8
        finer = Type.Q6_K if not 0 <= inner < LAYERS * 3 // 4 or inner % 3 == 2 else Type.Q4_K
        layer = f"blk.{index}."
        for norm in "attn_norm", "attn_q_norm", "attn_k_norm", "ffn_norm":
            yield layer + norm, ones, None
        for part, kind in ("q", Type.Q4_K), ("k", Type.Q4_K), ("v", finer):
            yield matrix(f"{layer}attn_{part}", kind, WIDTH, WIDTH)
        yield matrix(f"{layer}attn_output", Type.Q4_K, WIDTH, WIDTH, gain=_OUTPUT_GAIN)
        router = rng.standard_normal((EXPERTS, WIDTH), np.float32) / WIDTH**0.5
        yield f"{layer}ffn_gate_inp", router, None
        for part in "gate", "up":
            yield matrix(f"{layer}ffn_{part}_exps", Type.Q4_K, EXPERTS, EXPERT_WIDTH, WIDTH)
        yield matrix(f"{layer}ffn_down_exps", finer, EXPERTS, WIDTH, EXPERT_WIDTH)


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    """Write 4.2 GB to FOLDER/olmoe-Q4_K_M.gguf. The model has no tokenizer."""
    sizes: dict[str, Any] = CONFIG
    writer = gguf.GGUFWriter(folder / "olmoe-Q4_K_M.gguf", "olmoe")
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(WIDTH)
    writer.add_vocab_size(VOCABULARY)
    writer.add_feed_forward_length(EXPERT_WIDTH)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(sizes["num_experts_per_tok"])
    writer.add_head_count(sizes["num_attention_heads"])
    writer.add_head_count_kv(sizes["num_key_value_heads"])
    writer.add_context_length(sizes["max_position_embeddings"])
    writer.add_rope_freq_base(sizes["rope_theta"])
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_tokenizer_model("none")
    for name, values, kind in _tensors():
        writer.add_tensor(f"{name}.weight", values, raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    except OSError as error:
        raise click.ClickException(str(error)) from None
    finally:
        writer.close()


if __name__ == "__main__":
    main()
