"""The plan for GLM-5.2 against the published sizes of its release and of upstream's containers."""

import math

import pytest

from colibri_py.memory.budget import Budget
from colibri_py.memory.footprint import Footprint
from colibri_py.memory.planner import make_plan
from colibri_py.options import Settings
from colibri_py.tools.forecast.sizes import token_work
from colibri_py.weights.sources.safetensors import StoredTensor
from tests.support.building import from_config, from_files

LAYERS = 78


class ContainerHeaders:
    """What the headers of upstream's container say. It has no indexer."""

    def __init__(self, folder, manifest, expert_format):
        self.folder = folder
        self.files = []
        self.tensors = {}
        self.other_bytes = self.expert_bytes = 0
        shapes = {p.own_tensor: (p.rows, p.cols) for p, _ in manifest.stored_parts()}
        for name, shape in (
            shapes | {array.name: array.shape for array in manifest.arrays()}
        ).items():
            if ".indexer." not in name:
                number = 4 if "_proj" in name else int("embed" in name or "lm_head" in name)
                self.other_bytes += self._add(name, shape, number)
        for layer in manifest.experts:
            for part in layer.parts(0):  # planning looks at no other expert
                size = self._add(part.own_tensor, (part.rows, part.cols), expert_format)
                self.expert_bytes += layer.count * size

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
    return from_config(golden / "glm-real")


def test_the_config_gives_the_parameters_and_the_download(real):
    model, source = real
    manifest = model.manifest
    experts = sum(
        layer.count * part.rows * part.cols for layer in manifest.experts for part in layer.parts(0)
    )
    others = sum(part.rows * part.cols for part, _ in manifest.stored_parts())
    others += sum(math.prod(array.shape) for array in manifest.arrays())
    assert (experts, experts + others) == (724_775_731_200, 743_377_019_904)
    assert round(source.release_bytes(manifest) / 1e9) == 756


def test_the_cache_of_a_token(real):
    pages = (Footprint(*real, 8, 4096, page_bits=bits).state.page_bytes for bits in (32, 16))
    assert [round(page / 128 / 1e3) for page in pages] == [190, 95]


@pytest.mark.parametrize(
    ("expert_format", "payload", "expert_bytes"),
    [(4, 419_282_314_240, 21_233_664), (6, 289_049_405_440, 14_450_700 - 3 * 4)],  # without tags
)
def test_upstreams_containers(real, expert_format, payload, expert_bytes):
    everything, source = real
    headers = ContainerHeaders(source.config.path.parent, everything.manifest, expert_format)
    assert headers.other_bytes + headers.expert_bytes == payload
    assert round(headers.other_bytes / 1e8) == 116
    container = from_files(headers.folder, headers)
    plan = make_plan(*container, Settings(bits=8, chunk=1), Budget(64 * 10**9))
    work = token_work(*container, plan)
    assert work.routed_bytes == 75 * 8 * expert_bytes
    # Each kv_b_proj is held as two maps of 8.5 bits a weight, in place of its 4.5.
    growth = LAYERS * 28672 * 512 // 2
    assert plan.trunk_bytes == pytest.approx(headers.other_bytes + growth, rel=1e-4)
