"""The indexer, and attention over what it selects."""

import numpy as np
import pytest

from colibri_py import ops
from colibri_py.errors import InputError
from tests.ops import bounds
from tests.ops.bounds import U, assert_same_bits, assert_within, normal
from tests.ops.test_attention import attend, attention_bound
from tests.reference import operations as reference


def scores_of(q, weights, keys):
    dots = np.einsum("rhd,td->rht", q.astype(np.float64), keys)
    return np.einsum("rh,rht->rt", weights, np.maximum(dots, 0))


def best_positions(scores, position, top_k):
    chosen = np.full((len(scores), top_k), -1)
    for row, own in enumerate(scores):
        best = np.argsort(-own[: position + row + 1], kind="stable")[:top_k]
        chosen[row, : len(best)] = np.sort(best)
    return chosen


@pytest.mark.parametrize(("heads", "dim"), [(1, 8), (9, 24), (32, 128), (41, 16)])
@pytest.mark.parametrize(
    ("position", "rows", "top_k"), [(0, 9, 5), (3, 2, 5), (255, 3, 1), (1700, 1, 300), (4200, 1, 7)]
)
def test_ties_go_to_the_earlier_position(rng, heads, dim, position, rows, top_k, backend):
    """Small integers make every score exact, and many of them equal."""
    q, weights = rng.integers(-1, 2, (rows, heads, dim)), rng.integers(-2, 3, (rows, heads))
    keys = rng.integers(-1, 2, (position + rows + 5, dim)).astype(np.float32)
    expected = best_positions(scores_of(q, weights, keys), position, top_k)
    keys[position + rows :] = np.nan
    actual = ops.index_select(q, weights, keys, position, top_k, backend=backend)
    np.testing.assert_array_equal(actual, expected)


def test_no_position_left_out_is_better_by_more_than_rounding(rng, backend):
    q, weights, keys = normal(rng, 4, 32, 128), normal(rng, 4, 32), normal(rng, 904, 128)
    chosen = ops.index_select(q, weights, keys, 900, 200, backend=backend)
    scores = scores_of(q, weights, keys)
    error = (128 * U + bounds.sum_error(32, 8)) * scores_of(*map(np.abs, (q, weights, keys))).max()
    for row, positions in enumerate(chosen):
        assert np.all(np.diff(positions) > 0)
        left_out = np.delete(scores[row, : 901 + row], positions)
        assert left_out.max() <= scores[row, positions].min() + 2 * error


def test_nan_scores_still_choose_distinct_positions(rng, backend):
    q, keys = normal(rng, 1, 4, 8), normal(rng, 300, 8)
    (chosen,) = ops.index_select(q, np.full((1, 4), np.nan), keys, 299, 40, backend=backend)
    assert len(set(chosen.tolist()) & set(range(300))) == 40


@pytest.mark.parametrize("heads", [2, 5, 40])
@pytest.mark.parametrize(("position", "rows", "top_k"), [(0, 9, 6), (400, 1, 130), (128, 4, 130)])
def test_attention_reads_only_the_selected_positions(rng, heads, position, rows, top_k, backend):
    q, cache = normal(rng, rows, heads, 72), normal(rng, 1, position + rows, 72)
    chosen = best_positions(normal(rng, rows, position + rows), position, top_k)
    cache[0, np.setdiff1d(np.arange(position + rows), chosen)] = np.nan
    options = {"scale": 0.1, "latent_dim": 64}
    run = attend if heads >= 16 else ops.attention  # Rows that select share no tile.
    actual = run(q, cache, position, selected=np.int32(chosen), **options, backend=backend)
    for row, positions in enumerate(chosen):
        own_q, entries = q[row : row + 1], cache[:, positions[positions >= 0]]
        last = entries.shape[1] - 1
        assert_within(
            actual[row : row + 1], *attention_bound(own_q, entries, last, options, backend)
        )
        if backend.exact:
            alone = ops.attention(own_q, entries, last, **options, backend=backend)
            assert_same_bits(actual[row], alone[0])


@pytest.mark.parametrize("selected", [[[0, 9]], [[0, -1]], [[0, 1], [0, 1]]])
def test_a_selection_beyond_the_row_is_refused(rng, selected):
    q, cache = normal(rng, 1, 2, 8), normal(rng, 1, 10, 8)
    with pytest.raises(InputError, match="select"):
        ops.attention(q, cache, 5, scale=1, latent_dim=8, selected=selected)


@pytest.mark.parametrize("width", [1, 73, 128, 700])
def test_layer_norm(rng, width, backend):
    x, (weight, bias) = normal(rng, 3, width) + 2, normal(rng, 2, width)
    centred = x - x.mean(axis=-1, keepdims=True, dtype=np.float64)
    expected = reference.rms_norm(centred, weight, 1e-5)
    # The mean's error moves each element, and the norm by no larger a share of the row's size.
    shift = (bounds.sum_error(width, 256) + 2 * U) * np.abs(x).max()
    moved = shift / np.sqrt(np.mean(centred**2, axis=-1, keepdims=True) + 1e-5)
    bound = moved * np.abs(weight) + (moved + bounds.norm_error(width, 256)) * np.abs(expected)
    actual = ops.layer_norm(x, weight, bias, backend=backend)
    assert_within(actual, expected + bias, bound + U * np.abs(expected + bias))


def test_clamp(rng, backend):
    x = np.append(normal(rng, 300), np.float32([np.inf, -np.inf, np.nan]))
    np.testing.assert_array_equal(ops.clamp(x, 0.5, backend=backend), x.clip(-0.5, 0.5))
