from functools import partial
from itertools import combinations

import numpy as np
import pytest

from colibri_py import ops
from colibri_py.ops import Format
from tests.ops import bounds
from tests.ops.bounds import U, assert_relative, assert_same_bits, assert_within, normal
from tests.ops.cases import moe_arguments, moe_block
from tests.ops.matrices import decoded, format_name, product
from tests.reference import operations as reference

expert_counts = pytest.mark.parametrize("experts", [1, 24, 168, 256, 257, 896, 4099])
scorings = pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])


def top_ks(experts):
    return sorted({min(k, experts) for k in (1, 2, 8, 16, 33, 300)})


def by_id(ids, weights):
    order = np.argsort(ids, axis=1)
    return np.take_along_axis(ids, order, axis=1), np.take_along_axis(weights, order, axis=1)


@expert_counts
@pytest.mark.parametrize("normalize", [False, True])
def test_sigmoid_router(rng, experts, normalize, backend):
    logits, bias = normal(rng, 3, experts), normal(rng, experts) / 4
    scores = reference.sigmoid(logits) + bias
    for top_k in top_ks(experts):
        ids, weights = ops.route(
            logits, top_k, bias=bias, normalize=normalize, scale=2.5, backend=backend
        )
        score_error = bounds.SIGMOID_ERROR + U * np.abs(scores).max()
        assert np.all(np.diff(np.take_along_axis(scores, ids, axis=1)) <= 2 * score_error)
        expected_ids, expected = reference.route_sigmoid(logits, bias, top_k, normalize, 2.5)
        ids, weights = by_id(ids, weights)
        np.testing.assert_array_equal(ids, expected_ids)
        assert_relative(weights, expected, 2 * bounds.SIGMOID_ERROR + (top_k + 2) * U)


@expert_counts
def test_softmax_router(rng, experts, backend):
    logits = normal(rng, 3, experts)
    power_error = bounds.EXP_ERROR + U * np.ptp(logits)
    for top_k in top_ks(experts):
        ids, weights = ops.route(logits, top_k, scoring="softmax", backend=backend)
        np.testing.assert_array_equal(ids, np.argsort(-logits, kind="stable")[:, :top_k])
        _, expected = reference.route_softmax(logits, top_k)
        assert_relative(by_id(ids, weights)[1], expected, 2 * power_error + (top_k + 2) * U)


@expert_counts
def test_softmax_over_all_experts(rng, experts, backend):
    logits = normal(rng, 3, experts)
    top_k = min(8, experts)
    ids, weights = ops.route(logits, top_k, scoring="softmax", normalize=False, backend=backend)
    expected = np.take_along_axis(reference.softmax(logits.astype(np.float64)), ids, axis=1)
    power_error = bounds.EXP_ERROR + U * np.ptp(logits)
    assert_relative(weights, expected, 2 * power_error + bounds.sum_error(experts, 32) + 2 * U)


@expert_counts
@scorings
def test_a_tie_goes_to_the_lower_id(rng, experts, scoring, backend):
    logits = rng.choice([-1.0, -0.0, 0.0, 1.0], (4, experts))
    for top_k in 1, min(16, experts), min(1000, experts):
        ids, _ = ops.route(logits, top_k, scoring=scoring, backend=backend)
        np.testing.assert_array_equal(ids, np.argsort(-logits, kind="stable")[:, :top_k])


@scorings
@pytest.mark.parametrize("poison", [np.nan, -np.nan])
def test_nan_logits_still_choose_distinct_experts(rng, scoring, poison, backend):
    logits = normal(rng, 3, 896)
    logits[0] = logits[1, ::2] = poison
    ids, weights = ops.route(logits, 16, scoring=scoring, backend=backend)
    for chosen in ids.tolist():
        assert len(set(chosen) & set(range(896))) == 16
    assert np.isnan(weights[0]).all()
    assert np.isfinite(weights[2]).all()


@pytest.mark.parametrize("caps", [None, (4, 25)])
@pytest.mark.parametrize("format", [Format.F32, Format.MXFP4], ids=format_name)
def test_a_block_of_odd_sizes(rng, format, caps, exact_backend):
    x, ids, weights, experts = moe_arguments(rng, format, 6, width=45, hidden=19)
    activation = reference.silu_gate
    if caps:
        activation = partial(reference.situ_gate, gate_cap=caps[0], up_cap=caps[1])
    bound = np.zeros(x.shape)
    for (row, rank), id_ in np.ndenumerate(ids):
        expert = experts[id_]
        gate, gate_bound = product(x[row], expert.gate, exact=True)
        up, up_bound = product(x[row], expert.up, exact=True)
        hidden = activation(gate, up)
        # Neither activation is steeper in the gate than SiLU, or in `up` than the gate's size.
        carried = bounds.SILU_SLOPE * gate_bound * np.abs(up) + np.abs(gate) * up_bound
        carried += (bounds.SITU_ERROR + ids.shape[1] * U) * np.abs(hidden)
        _, down_bound = product(hidden, expert.down, exact=True)
        bound[row] += weights[row, rank] * (down_bound + np.abs(decoded(expert.down)) @ carried)

    values = {id_: tuple(map(decoded, expert)) for id_, expert in experts.items()}
    actual = moe_block(x, ids, weights, experts, situ_caps=caps, backend=exact_backend)
    assert_within(actual, reference.moe_block(x, ids, weights, values, activation), bound)


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("format", Format, ids=format_name)
def test_a_block_is_the_weighted_sum_of_its_products(rng, format, rows, backend):
    x, ids, weights, experts = moe_arguments(rng, format, rows)
    terms = np.zeros((*ids.shape, x.shape[1]))
    for id_ in np.unique(ids):
        chosen = np.nonzero(ids == id_)
        # A CPU picks its kernel by an expert's rows, and a GPU by the whole block's.
        batch = chosen[0] if backend.name == "cpu" else np.arange(rows)
        gate, up = (ops.matmul(x[batch], m, backend=backend) for m in experts[id_][:2])
        hidden = ops.silu_gate(gate, up, backend=backend)
        outputs = ops.matmul(hidden, experts[id_].down, backend=backend)
        terms[chosen] = outputs[np.isin(batch, chosen[0])]
    terms *= weights[..., None]
    actual = moe_block(x, ids, weights, experts, backend=backend)
    assert_within(actual, terms.sum(axis=1), ids.shape[1] * U * np.abs(terms).sum(axis=1))


@pytest.mark.parametrize("rows", [1, 7])
def test_the_bits_do_not_depend_on_which_experts_come_late(rng, rows, backend):
    x, ids, weights, experts = moe_arguments(rng, Format.MXFP4, rows, width=64, hidden=96)
    expected = moe_block(x, ids, weights, experts, backend=backend)
    for count in range(1, len(experts) + 1):
        for late in combinations(experts, count):
            early = {id_: expert for id_, expert in experts.items() if id_ not in late}
            pending = ops.moe_block_begin(x, ids, weights, early, backend=backend)
            actual = ops.moe_block_end(pending, {id_: experts[id_] for id_ in late})
            assert_same_bits(actual, expected)


def test_exact_bits_do_not_depend_on_the_batch(rng, exact_backend):
    *inputs, experts = moe_arguments(rng, Format.MXFP4, 9, width=64, hidden=96)
    together = moe_block(*inputs, experts, backend=exact_backend)
    for row in range(9):
        token = (part[row : row + 1] for part in inputs)
        assert_same_bits(moe_block(*token, experts, backend=exact_backend)[0], together[row])
