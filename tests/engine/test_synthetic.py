"""Models with random weights and no files."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from colibri_py.errors import ComputeError, InputError
from colibri_py.memory.footprint import Footprint
from colibri_py.models.families import build
from colibri_py.options import Settings
from colibri_py.runtime.backend import cpu_backend
from colibri_py.tools.advice import what_would_fit
from colibri_py.tools.synthetic_k3 import kimi_k3, kimi_k3_miniature
from colibri_py.weights.sources.synthetic.source import RandomSource
from tests.engine import running
from tests.engine.pretend_gpu import PretendGpu
from tests.engine.running import assert_same_bits, fixed_bytes, load, load_engine
from tests.memory.test_plan import ShapesOnly
from tests.support.building import from_files

SHALLOW = replace(kimi_k3_miniature(), layers=5)


@pytest.mark.parametrize("bits", [4, 32])
def test_93_layers_keep_their_scale_and_use_their_experts(bits):
    trace = running.trace(load(kimi_k3_miniature(), bits=bits), range(64))
    assert 0.5 < trace["logits"].std() < 2
    for layer in range(1, 93):
        assert 0.1 < trace[f"layer.{layer}.mlp"].std() < 10
        assert len(np.unique(trace[f"layer.{layer}.expert_ids"])) >= 6


def test_weights_are_seeded_and_16_bits_hold_them_exactly():
    assert_same_bits(load(SHALLOW, bits=16).forward([1, 2]), load(SHALLOW).forward([1, 2]))


def test_no_two_experts_are_the_same(monkeypatch):
    slots = []
    monkeypatch.setattr(
        "colibri_py.streaming.resident.slabs_of",
        lambda held: slots.extend(held) or [held[0].buffer],
    )
    backend = cpu_backend(threads=1)
    load_engine(kimi_k3_miniature(), Settings(ctx=8), backend=backend)
    contents = set()
    for buffer, offset in slots:
        expert = np.empty(slots[1].offset, np.uint8)
        backend._native.read(buffer, offset, expert)
        contents.add(expert.tobytes())
    assert len(contents) == 92 * 8


def test_the_real_widths_are_those_of_the_release(golden):
    folder, model = golden / "kimi-k3-real", kimi_k3(experts=16)
    real = Footprint(*from_files(folder, ShapesOnly(folder)), 4, context=64)
    source = RandomSource(model)
    made_up = Footprint(build(source), source, 4, context=64)
    assert (fixed_bytes(made_up, 8), made_up.expert_bytes) == (
        fixed_bytes(real, 8),
        real.expert_bytes,
    )


def test_a_model_that_is_too_large_is_told_what_would_fit():
    model, settings = replace(SHALLOW, layers=9, experts=400), Settings(bits=4, ctx=8, threads=1)
    gpu = PretendGpu(free=4 * 10**6)
    with pytest.raises(ComputeError, match="would fit") as refusal:
        load_engine(model, settings, backend=gpu, advise=partial(what_would_fit, model))
    advice = dict(re.findall(r"--(\w+) (\d+)", str(refusal.value)))
    assert advice.keys() == {"experts", "layers"}
    for name, count in advice.items():
        engine = load_engine(replace(model, **{name: int(count)}), settings, backend=gpu)
        assert "all experts" in engine.summary


def test_experts_cannot_be_streamed():
    with pytest.raises(InputError, match="no files to stream"):
        load(SHALLOW, expert_cache=0)


def test_progress_rises_to_one():
    fractions = []
    load_engine(SHALLOW, Settings("cpu", threads=1, ctx=8), fractions.append)
    assert fractions == sorted(fractions)
    assert fractions[0] < 0.5 and fractions[-1] == 1
