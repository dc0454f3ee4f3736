"""The synthetic trace has the figures that were published for Kimi K3."""

from statistics import mean

import pytest

from colibri_py.tools.routing_trace import RoutingTrace

LRU_HIT_RATES = {48: 53.7, 64: 58.4, 80: 61.8, 97: 64.7, 120: 68.0, 160: 72.9, 200: 76.6}


@pytest.fixture(scope="module")
def layers():
    trace = RoutingTrace()
    return [[trace.route(layer) for _ in range(3200)] for layer in range(6)]


def test_the_hit_curve(layers):
    by_last_use, depths = [], []
    for experts in layers[0]:
        depths += [by_last_use.index(e) if e in by_last_use else 896 for e in experts]
        by_last_use = experts + [expert for expert in by_last_use if expert not in experts]
    depths = depths[200 * 16 :]
    # The recipe is within 0.3 points, and three standard errors of 48,000 draws are 0.7.
    for slots, percent in LRU_HIT_RATES.items():
        assert 100 * sum(d < slots for d in depths) / len(depths) == pytest.approx(percent, abs=1)


@pytest.mark.parametrize(("window", "distinct"), [(1, 16), (2, 27), (4, 44), (8, 73), (12, 97)])
def test_distinct_experts_in_consecutive_tokens(layers, window, distinct):
    counts = [len(set().union(*ids[n : n + window])) for ids in layers for n in range(3000)]
    # The figures are rounded by up to 0.5, and three standard errors of six layers are 0.5.
    assert mean(counts) == pytest.approx(distinct, abs=1)


@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (16, 16), (17, 16), (1000, 16)])
def test_other_numbers_of_experts(experts, top_k):
    trace = RoutingTrace(experts, top_k)
    for _ in range(20):
        routed = set(trace.route(3))
        assert len(routed) == top_k and routed <= set(range(experts))
