"""The plan for GLM-5.2 against the published sizes of its release and of upstream's containers."""

import math

import pytest

from colibri_py.memory.budget import Budget
from colibri_py.memory.footprint import Footprint
from colibri_py.memory.planner import make_plan
from colibri_py.options import Settings
from colibri_py.tools.forecast.sizes import token_work
from colibri_py.weights.config import Config
from colibri_py.weights.needs import needed_weights
from colibri_py.weights.sources.safetensors import StoredTensor
from colibri_py.weights.store import FileStore

LAYERS = 78


class ContainerHeaders:
    """What the headers of upstream's container say. It has no indexer."""

    def __init__(self, config, asked, expert_format):
        self.folder = config.path.parent
        self.tensors = {}
        self.other_bytes = self.expert_bytes = 0
        shapes = {p.own_tensor: (p.rows, p.cols) for parts in asked.matrices for p in parts}
        for name, shape in (shapes | asked.tensors).items():
            if ".indexer." not in name:
                number = 4 if "_proj" in name else int("embed" in name or "lm_head" in name)
                self.other_bytes += self._add(name, shape, number)
        for count, parts_of in asked.expert_layers.values():
            for part in parts_of(0):  # planning looks at no other expert
                size = self._add(part.own_tensor, (part.rows, part.cols), expert_format)
                self.expert_bytes += count * size

    def _add(self, name, shape, number):
        values = math.prod(shape)
        if not number:
            self.tensors[name] = StoredTensor(name, self.folder, 0, 4 * values, "F32", shape)
            return 4 * values
        sizes = {1: (values, shape[0]), 4: (values // 2, values // 64), 6: (values // 256 * 98, 1)}
        codes, scales = sizes[number]
        self.tensors[name] = StoredTensor(name, self.folder, 0, codes, "U8", (codes,))
        self.tensors[f"{name}.qs"] = StoredTensor(
            name, self.folder, 0, 4 * scales, "F32", (scales,)
        )
        return codes + 4 * scales

    def __contains__(self, name):
        return name in self.tensors

    def tensor(self, name, shape=None):
        return self.tensors[name]

    def stamp(self, name):
        return None


@pytest.fixture(scope="module")
def real(golden):
    config = Config.read(golden / "glm-real")
    return config, needed_weights(config, None)


def test_the_config_gives_the_parameters_and_the_download(real):
    _, asked = real
    experts = sum(
        count * part.rows * part.cols
        for count, parts_of in asked.expert_layers.values()
        for part in parts_of(0)
    )
    others = sum(part.rows * part.cols for parts in asked.matrices for part in parts)
    others += sum(map(math.prod, asked.tensors.values()))
    assert (experts, experts + others) == (724_775_731_200, 743_377_019_904)
    assert round(asked.stored_bytes() / 1e9) == 756


def test_the_cache_of_a_token(real):
    short, long = (Footprint(*real, 8, context).state_bytes for context in (4096, 8192))
    assert round((long - short) / 4096 / 1e3) == 190


@pytest.mark.parametrize(
    ("expert_format", "payload", "expert_bytes"),
    [(4, 419_282_314_240, 21_233_664), (6, 289_049_405_440, 14_450_700 - 3 * 4)],  # without tags
)
def test_upstreams_containers(real, expert_format, payload, expert_bytes):
    config, everything = real
    headers = ContainerHeaders(config, everything, expert_format)
    assert headers.other_bytes + headers.expert_bytes == payload
    assert round(headers.other_bytes / 1e8) == 116
    store = FileStore(headers)
    plan = make_plan(config, store, Settings(bits=8, chunk=1), Budget(64 * 10**9))
    work = token_work(config, needed_weights(config, store), store, plan)
    assert work.routed_bytes == 75 * 8 * expert_bytes
    # Each kv_b_proj is held as two maps of 8.5 bits a weight, in place of its 4.5.
    growth = LAYERS * 28672 * 512 // 2
    assert plan.trunk_bytes == pytest.approx(headers.other_bytes + growth, rel=1e-4)
