"""The bytes of a model that a token reads, and those that are kept on disk once quantized."""

from colibri_py._native import Format, MatrixLayout
from colibri_py.memory.plan import Plan
from colibri_py.tools.forecast.estimate import TokenWork
from colibri_py.weights.config import Config
from colibri_py.weights.config_store import ConfigStore
from colibri_py.weights.matrices import Precision, format_for_floats
from colibri_py.weights.needs import AS_STORED
from colibri_py.weights.store import WeightStore


def token_work(config: Config, asked: ConfigStore, store: WeightStore, plan: Plan) -> TokenWork:
    """`asked` is what `needed_weights` gives, and `store` knows the formats."""
    sizes = {
        parts[0].name: store.matrix_layout(parts, plan.bits, precision).end
        for parts, precision in asked.matrices.items()
    }
    shared = sum(size for name, size in sizes.items() if ".shared_experts." in name)
    # A token takes one row of the embedding, unless that is the head as well.
    unread = sizes.get("model.embed_tokens", 0) if "lm_head" in sizes else 0
    key = "num_experts_per_token" if config.has("num_experts_per_token") else "num_experts_per_tok"
    top_k = config.size(key)
    layers = [store.experts(*layer, plan.bits) for layer in asked.expert_layers.values()]
    return TokenWork(
        serial_bytes=plan.trunk_bytes - unread - shared,
        shared_bytes=shared,
        routed_bytes=top_k * sum(layer.size for layer in layers),
        routed_experts=top_k * len(layers),
        all_experts=sum(layer.count for layer in layers),
    )


def prepared_bytes(asked: ConfigStore, store: WeightStore, bits: int) -> int:
    """The matrices that `bits` makes smaller than they are stored, and those that are derived."""
    if bits >= AS_STORED:
        return 0
    sizes = [  # held, and as stored
        [store.matrix_layout(parts, at, precision).end for at in (bits, AS_STORED)]
        for parts, precision in asked.matrices.items()
    ]
    for count, parts_of in asked.expert_layers.values():
        sizes.append([count * store.experts(count, parts_of, at).size for at in (bits, AS_STORED)])
    total = sum(held for held, stored in sizes if held < stored)
    for part in asked.derived:
        if store is not asked and store.has(part.own_tensor):  # a container has kept it
            continue
        held_as = format_for_floats(Format.F32, part.cols, bits, Precision.SENSITIVE)
        total += MatrixLayout.packed(held_as, part.rows, part.cols).end
    return total
