import numpy as np
import pytest

from colibri_py import ops
from tests.ops import bounds
from tests.ops.bounds import U, assert_relative, assert_same_bits, assert_within, normal
from tests.ops.cases import kda_arguments
from tests.reference import operations as reference

head_shapes = pytest.mark.parametrize(
    ("heads", "dim"), [(1, 8), (3, 24), (2, 32), (5, 72), (2, 128)]
)
PER_ROW = "qkv", "decay_logits", "beta_logits", "gate_logits"


@pytest.mark.parametrize(("channels", "width"), [(1, 2), (13, 4), (384, 4), (1001, 3)])
def test_conv_silu(rng, channels, width, backend):
    x, taps = normal(rng, 6, channels), normal(rng, width, channels)
    window = normal(rng, width - 1, channels)
    history = np.vstack([window, x])
    for rows in 1, 2, 6:
        actual, new_window = ops.kda_conv_silu(x[:rows], window, taps, backend=backend)
        assert_same_bits(new_window, history[rows : rows + width - 1])
        past = np.pad(window.T, [(0, 0), (1, 0)])  # the reference keeps one more input
        for row in range(rows):
            expected, past = reference.kda_conv_silu(x[row], past, taps.T)
            sum_error = width * U * np.abs(taps.T * past).sum(axis=1)
            assert_relative(actual[row], expected, bounds.SILU_ERROR, bounds.SILU_SLOPE * sum_error)


@head_shapes
def test_l2_norm(rng, heads, dim, backend):
    q, k = normal(rng, 2, 3, heads, dim)
    q[0] = 0
    k[0] *= 1e-4  # where epsilon counts
    actual = ops.kda_l2_norm(q, k, backend=backend)
    for pair in zip(actual, reference.kda_l2_norm(q, k), strict=True):
        assert_relative(*pair, bounds.norm_error(dim, 32) + 2 * U)  # and 1 / sqrt(dim)


def state_bounds(state, q, k, v, decay, beta, input_error=0.0):
    """For the output and the state. With these signs, every term of the rule adds."""
    output_size, state_size = reference.kda_state(
        np.abs(state), np.abs(q), np.abs(k), -np.abs(v), decay, -beta
    )
    dot_error = bounds.sum_error(q.shape[-1], 8)
    error = dot_error + 4 * U + input_error
    return (error + dot_error) * output_size, error * state_size


@head_shapes
def test_state(rng, heads, dim, backend):
    first_state = state = normal(rng, heads, dim, dim)
    q, k = ops.kda_l2_norm(*normal(rng, 2, 5, heads, dim))
    v = normal(rng, 5, heads, dim)
    inputs = q, k, v, rng.random(q.shape, np.float32), rng.random((5, heads), np.float32)
    outputs = []
    for token in zip(*inputs, strict=True):
        expected_output, expected_state = reference.kda_state(state, *token)
        output_bound, state_bound = state_bounds(state, *token)
        output, state = ops.kda_state(state, *(part[None] for part in token), backend=backend)
        assert_within(output[0], expected_output, output_bound)
        assert_within(state, expected_state, state_bound)
        outputs.append(output[0])
    together = ops.kda_state(first_state, *inputs, backend=backend)
    assert_same_bits(together, (np.stack(outputs), state))


def first_stages(arguments, backend):
    """q, k and v [rows, heads, dim] as they reach the state, and the new window."""
    mixed, window = ops.kda_conv_silu(
        arguments["qkv"], arguments["window"], arguments["taps"], backend=backend
    )
    q, k, v = mixed.reshape(len(mixed), 3, *arguments["state"].shape[:2]).swapaxes(0, 1)
    return *ops.kda_l2_norm(q, k, backend=backend), v, window


@head_shapes
def test_the_fused_step_gives_the_bits_of_its_stages(rng, heads, dim, exact_backend):
    arguments = kda_arguments(rng, 6, heads, dim)
    # No stage computes the decay, so it is driven to where it is exactly 0 or 1.
    kept = rng.random((6, heads, dim)) < 0.8
    arguments["decay_logits"] = np.where(kept, -1e6, 1e6).reshape(6, -1)
    _, state, window = ops.kda_step(**arguments, lower_bound=-100, backend=exact_backend)

    q, k, v, staged_window = first_stages(arguments, exact_backend)
    beta = ops.sigmoid_gate(arguments["beta_logits"], np.ones((6, heads)), backend=exact_backend)
    _, staged_state = ops.kda_state(arguments["state"], q, k, v, kept, beta, backend=exact_backend)
    assert_same_bits((state, window), (staged_state, staged_window))


@head_shapes
def test_the_fused_step_decays_norms_and_gates(rng, heads, dim, backend):
    arguments = kda_arguments(rng, 1, heads, dim)
    output, state, _ = ops.kda_step(**arguments, backend=backend)

    q, k, v, _ = first_stages(arguments, backend)
    logits = arguments["decay_logits"].astype(np.float64) + arguments["decay_bias"]
    decay = reference.kda_decay(logits.reshape(heads, dim), arguments["a_log"], -5)
    beta = reference.sigmoid(arguments["beta_logits"][0])
    token = arguments["state"], q[0], k[0], v[0], decay, beta
    # z * sigmoid'(z) < 1/4 damps the error of z, and the lower bound magnifies the sigmoid's.
    decay_error = 5 * ((bounds.EXP_ERROR + 2 * U) / 4 + bounds.SIGMOID_ERROR + U) + bounds.EXP_ERROR
    raw_bound, state_bound = state_bounds(*token, decay_error + bounds.SIGMOID_ERROR)
    raw, expected_state = reference.kda_state(*token)
    assert_within(state, expected_state, state_bound)

    gate = reference.sigmoid(arguments["gate_logits"]).reshape(heads, dim)
    gain = arguments["norm_weight"] * gate
    rms = np.sqrt(np.mean(raw**2, axis=1, keepdims=True) + 1e-5)
    carried = raw_bound / rms + np.abs(raw) * raw_bound.max(axis=1, keepdims=True) / rms**2
    assert_relative(
        output.reshape(heads, dim),
        reference.rms_norm(raw, gain, 1e-5),
        bounds.norm_error(dim, 32) + bounds.SIGMOID_ERROR + U,
        np.abs(gain) * carried,
    )


@head_shapes
def test_many_rows_give_the_bits_of_one_at_a_time(rng, heads, dim, backend):
    arguments = kda_arguments(rng, 9, heads, dim)
    together = ops.kda_step(**arguments, backend=backend)
    outputs = []
    for row in range(9):
        token = {name: arguments[name][row : row + 1] for name in PER_ROW}
        output, state, window = ops.kda_step(**arguments | token, backend=backend)
        arguments |= {"state": state, "window": window}
        outputs.append(output)
    assert_same_bits(together, (np.vstack(outputs), state, window))


def test_the_unbounded_decay_is_by_softplus(rng, backend):
    """With no update, a state of ones is left holding each key's decay."""
    arguments = kda_arguments(rng, 1, 4, 64)
    logits = np.linspace(-30, 6, 256, dtype=np.float32)
    arguments |= {
        "state": np.ones((4, 64, 64)),
        "decay_logits": logits[None],
        "decay_bias": np.zeros(256),
        "beta_logits": np.full((1, 4), -200.0),
    }
    _, state, _ = ops.kda_step(**arguments, lower_bound=-np.inf, backend=backend)
    rates = np.repeat(np.exp(arguments["a_log"].astype(np.float64)), 64)
    exponents = -rates * np.logaddexp(0, logits.astype(np.float64))
    # Softplus is an exp, a sum, a quotient and a short series; the rate is an exp and a product.
    error = bounds.EXP_ERROR + np.abs(exponents) * (2 * bounds.EXP_ERROR + 6 * U)
    assert_within(state[..., 0].ravel(), np.exp(exponents), error * np.exp(exponents))
