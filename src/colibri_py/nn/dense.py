"""The feed-forward block of a layer that has no experts."""

from colibri_py.nn.config import NoBias
from colibri_py.nn.decoder import DecoderConfig, layer_name
from colibri_py.nn.layers import GatedMlp
from colibri_py.runtime.graph import SILU
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import Size


class DenseConfig(DecoderConfig):
    intermediate_size: Size
    mlp_bias: NoBias = False


def dense_mlp(config: DenseConfig, weights: Weights, index: int) -> GatedMlp:
    name = f"{layer_name(index)}.mlp"
    return GatedMlp(weights, name, config.hidden_size, config.intermediate_size, SILU)
