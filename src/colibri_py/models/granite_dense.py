"""Granite without experts."""

from functools import partial

from colibri_py.models.chat_facts import ChatFacts
from colibri_py.models.family import Family
from colibri_py.models.granite import Granite, GraniteBaseConfig
from colibri_py.nn.dense import DenseConfig, dense_mlp
from colibri_py.weights.builder import Weights


class DenseGraniteConfig(GraniteBaseConfig, DenseConfig):
    pass


def _network(config: DenseGraniteConfig, weights: Weights) -> Granite:
    return Granite(config, weights, partial(dense_mlp, config, weights))


FAMILY = Family(DenseGraniteConfig, _network, ChatFacts("Granite"), eos_token_id=2)
