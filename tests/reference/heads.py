"""The prediction heads of GLM and Qwen3.5 over a whole sequence, with no cache."""

import numpy as np

from tests.reference import operations as ops
from tests.reference.weights import Weights, read_config

# What `wrongly` may name. Each is a mistake that an implementation could make.
MISTAKES = "hidden first", "norms swapped", "token unshifted", "chained unnormed", "no window"
QWEN_MISTAKES = "no offset", "no gate"


def chained_logits(folder, hidden, ids, steps, window, wrongly=None):
    """`[steps, vocab]`, for the tokens after `ids`. Each step goes on from the likeliest.

    `hidden` has the model's rows after its last norm, for all ids but the last.
    """
    head = _Head(folder, window, wrongly)
    hidden, logits = np.asarray(hidden, np.float64), []
    tokens = list(ids[:-1] if wrongly == "token unshifted" else ids[1:])
    for _ in range(steps):
        raw = head.layer(head.joined(hidden, tokens))[-1:]
        normed = head.norm(raw, head.output_norm)
        logits.append(head.weights.project("lm_head", normed)[0])
        hidden = np.concatenate([hidden, raw if wrongly == "chained unnormed" else normed])
        tokens.append(int(logits[-1].argmax()))
    return np.array(logits)


class _Head:
    def __init__(self, folder, window, wrongly):
        self.config, self.weights = read_config(folder), Weights.read(folder)
        self.is_glm = self.config["model_type"] == "glm_moe_dsa"
        self.window = None if wrongly == "no window" else window
        self.wrongly = wrongly
        if self.is_glm:
            self.name = f"model.layers.{self.config['num_hidden_layers']}"
            own = [f"{self.name}.{x}" for x in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
            self.embedding = self.weights["model.embed_tokens.weight"]
        else:
            self.name = "mtp.layers.0"
            own = ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
            self.embedding = self.weights["model.language_model.embed_tokens.weight"]
        self.projection, *self.input_norms, self.output_norm = own

    def norm(self, x, name, eps=None):
        offset = not self.is_glm and self.wrongly != "no offset"
        eps = eps or self.config.get("rms_norm_eps", 1e-6)
        return ops.rms_norm(x, self.weights[f"{name}.weight"] + offset, eps)

    def joined(self, hidden, tokens):
        norms = self.input_norms[:: -1 if self.wrongly == "norms swapped" else 1]
        halves = [self.norm(self.embedding[tokens], norms[0]), self.norm(hidden, norms[1])]
        halves = halves[:: -1 if self.wrongly == "hidden first" else 1]
        return self.weights.project(self.projection, np.concatenate(halves, axis=1))

    def layer(self, x):
        """Only the last row of the result is right."""
        attention = self._latent_attention if self.is_glm else self._gated_attention
        x = x[-1:] + attention(self.norm(x, f"{self.name}.input_layernorm"))
        return x + self._mlp(self.norm(x, f"{self.name}.post_attention_layernorm"))

    def _attend(self, q, k, v):
        seen = slice(-self.window if self.window else 0, None)
        return ops.attention(q[-1:], k[seen], v[seen], q.shape[-1] ** -0.5)

    def _latent_attention(self, x):
        config, name, rows = self.config, f"{self.name}.self_attn", len(x)
        weights, heads = self.weights.under(name), config["num_attention_heads"]
        own, theta = config["qk_nope_head_dim"], config["rope_parameters"]["rope_theta"]
        q = self.norm(weights.project("q_a_proj", x), f"{name}.q_a_layernorm", 1e-6)
        q = weights.project("q_b_proj", q).reshape(rows, heads, -1)
        q[..., own:] = ops.rope_neighbours(q[..., own:], np.arange(rows), theta)
        latent, key = np.split(
            weights.project("kv_a_proj_with_mqa", x), [config["kv_lora_rank"]], 1
        )
        latent = self.norm(latent, f"{name}.kv_a_layernorm", 1e-6)
        k, v = np.split(weights.project("kv_b_proj", latent).reshape(rows, heads, -1), [own], 2)
        key = ops.rope_neighbours(key[:, None], np.arange(rows), theta).repeat(heads, axis=1)
        attended = self._attend(q, np.concatenate([k, key], axis=2), v)
        return weights.project("o_proj", attended.reshape(1, -1))

    def _gated_attention(self, x):
        name, rows, dim = f"{self.name}.self_attn", len(x), self.config["head_dim"]
        weights, rope = self.weights.under(name), self.config["rope_parameters"]
        q, gate = np.split(weights.project("q_proj", x).reshape(rows, -1, 2 * dim), 2, axis=2)
        k, v = (weights.project(f"{part}_proj", x).reshape(rows, -1, dim) for part in "kv")
        q, k = self.norm(q, f"{name}.q_norm"), self.norm(k, f"{name}.k_norm")
        turned = int(dim * rope["partial_rotary_factor"])
        for each in q, k:
            part = each[..., :turned]
            part[...] = ops.rope_halves(part, np.arange(rows), rope["rope_theta"])
        attended = self._attend(q, k, v)
        if self.wrongly != "no gate":
            attended = attended * ops.sigmoid(gate[-1:])
        return weights.project("o_proj", attended.reshape(1, -1))

    def _mlp(self, x):
        config, weights = self.config, self.weights.under(f"{self.name}.mlp")
        top_k = config.get("num_experts_per_tok")
        if top_k is None:
            return ops.glu(x, *_matrices(weights), ops.silu_gate)
        logits = weights.project("gate", x)
        if self.is_glm:
            bias, scale = weights["gate.e_score_correction_bias"], config["routed_scaling_factor"]
            routing = ops.route_sigmoid(logits, bias, top_k, scale=scale)
            experts = [_matrices(weights.under(f"experts.{n}")) for n in range(logits.size)]
            shared = ops.glu(x, *_matrices(weights.under("shared_experts")), ops.silu_gate)
        else:
            routing = ops.route_softmax(logits, top_k)
            gates, ups = np.split(weights["experts.gate_up_proj"], 2, axis=1)
            experts = list(zip(gates, ups, weights["experts.down_proj"], strict=True))
            shared = ops.glu(x, *_matrices(weights.under("shared_expert")), ops.silu_gate)
            shared *= ops.sigmoid(weights.project("shared_expert_gate", x))
        return shared + ops.moe_block(x, *routing, experts, ops.silu_gate)


def _matrices(weights):
    return [weights[f"{role}_proj.weight"] for role in ("gate", "up", "down")]
