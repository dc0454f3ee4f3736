"""Write OLMoE's shape with random weights. It stands for the small layers that people run."""

from pathlib import Path

import click

from tests.support.k3_layout import write_shards
from tests.support.random_tensors import Recipes, matrix, norm_weight, normal, prefixed, write_json

LAYERS, WIDTH, VOCABULARY = 16, 2048, 50304
EXPERTS, EXPERT_WIDTH = 64, 1024
CONFIG = {
    "architectures": ["OlmoeForCausalLM"],
    "model_type": "olmoe",
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "vocab_size": VOCABULARY,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 8,
    "intermediate_size": EXPERT_WIDTH,
    "max_position_embeddings": 65536,  # The release has 4,096, which is too few to time a depth.
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}


def layer() -> Recipes:
    norms = "input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"
    recipes = {f"{name}.weight": norm_weight(WIDTH) for name in norms}
    recipes |= {f"self_attn.{part}_proj.weight": matrix(WIDTH, WIDTH) for part in "qkvo"}
    recipes["mlp.gate.weight"] = matrix(EXPERTS, WIDTH)
    expert = {f"{part}_proj.weight": matrix(EXPERT_WIDTH, WIDTH) for part in ("gate", "up")}
    expert["down_proj.weight"] = matrix(WIDTH, EXPERT_WIDTH)
    for index in range(EXPERTS):
        recipes |= prefixed(f"mlp.experts.{index}", expert)
    return recipes


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    """Write 13.8 GB to FOLDER. The model has no tokenizer."""
    if folder.exists() and any(folder.iterdir()):
        raise click.ClickException(f"{folder} is not empty")
    shards = [prefixed(f"model.layers.{index}", layer()) for index in range(LAYERS)]
    ends = {
        "model.embed_tokens.weight": normal(VOCABULARY, WIDTH),
        "model.norm.weight": norm_weight(WIDTH),
        "lm_head.weight": matrix(VOCABULARY, WIDTH),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_shards(folder, [*shards, ends])
        write_json(folder / "config.json", CONFIG)
    except OSError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
