"""Upstream's validation variables, against the float64 reference."""

import numpy as np
import pytest

from tests.cli.command import EXACT, as_json, assert_fails, colibri, succeed
from tests.engine.running import assert_close, prompt
from tests.reference import kimi_k3
from tests.reference import operations as reference
from tests.reference.weights import Weights, read_config
from tests.support.tiny_families import write_kimi_linear

IDS = prompt(7)


def run_arguments(folder, ids=IDS, tokens=4):
    words = " ".join(map(str, ids))
    return "run", folder, "--ids", words, "-n", tokens, "--temp", 0, "--chunk", 3, *EXACT


def read_dump(path):
    """Each vector with its name, in the file's order."""
    lines = iter(path.read_text().splitlines())
    vectors = []
    for header in lines:
        name, count = header.split(" ")
        values = []
        for index in range(int(count)):
            line = next(lines)
            values.append(float(line.split()[1]))
            assert line == f"  {index} {values[-1]:.16g}"
        vectors.append((name, np.array(values)))
    return vectors


@pytest.mark.parametrize(("layer", "token"), [(0, None), (3, 4), (4, 8)])
def test_a_layer_is_dumped_at_an_absolute_position(tiny_k3, tmp_path, layer, token):
    env = {"K3_VALIDATE_LAYER": str(layer), "TMPDIR": str(tmp_path)}
    path = tmp_path / ("k3_val" if token is None else "layer.txt")
    if token is not None:
        env |= {"K3_VALIDATE_TOKEN": str(token), "K3_VALIDATE_OUT": str(path)}

    generated = as_json(*run_arguments(tiny_k3), env=env)["ids"]

    expected = kimi_k3.forward(tiny_k3, IDS + generated)
    assert generated == expected["logits"][len(IDS) - 1 : -1].argmax(axis=1).tolist()
    dump = read_dump(path)
    assert [name for name, _ in dump] == ["nrm_attn", "att", "nrm_mlp", "mlp", "hidden"]
    for name, values in dump:
        assert_close(values, expected[f"layer.{layer}.{name}"][token or 0], name)


def first_kda_head(folder, ids):
    """For each position, what the dump should hold."""
    linear = read_config(folder)["linear_attn_config"]
    heads, dim = linear["num_heads"], linear["head_dim"]
    weights = Weights.read(folder).under("model.layers.0.self_attn")
    x = kimi_k3.forward(folder, ids)["layer.0.nrm_attn"]
    qkv = np.stack([weights.project(f"{part}_proj", x) for part in "qkv"], axis=1)
    taps = np.stack([weights[f"{part}_conv1d.weight"][:, 0] for part in "qkv"])
    z = weights.project("f_b_proj", weights.project("f_a_proj", x)) + weights["dt_bias"]
    floor = linear["gate_lower_bound"]
    alphas = reference.kda_decay(z.reshape(-1, heads, dim), weights["A_log"][:heads], floor)
    betas = reference.sigmoid(weights.project("b_proj", x))

    state, windows = np.zeros((heads, dim, dim)), np.zeros_like(taps)
    for inputs, alpha, beta in zip(qkv, alphas, betas, strict=True):
        convolved, windows = zip(*map(reference.kda_conv_silu, inputs, windows, taps), strict=True)
        q, k, v = np.reshape(convolved, (3, heads, dim))
        q, k = reference.kda_l2_norm(q, k)
        output, state = reference.kda_state(state, q, k, v, alpha, beta)
        inside = {"q": q, "k": k, "v": v, "alpha": alpha, "beta": beta[:, None], "output": output}
        yield {name: values[0] for name, values in inside.items()}


def test_kda_is_dumped_for_the_first_token_of_each_chunk(tiny_k3, tmp_path):
    path = tmp_path / "kda.txt"
    path.write_text("an earlier run\n")
    generated = as_json(*run_arguments(tiny_k3, tokens=2), env={"K3_DEBUG_OUT": str(path)})["ids"]

    expected = list(first_kda_head(tiny_k3, IDS + generated))
    dump = read_dump(path)
    records = [dict(dump[first : first + 8]) for first in range(0, len(dump), 8)]
    assert [record["position"][0] for record in records] == [0, 3, 6, 7]
    for record in records:
        for name, values in expected[int(record["position"][0])].items():
            assert_close(record[name], values, name)
        assert_close(record["output/(v*beta)"] * record["v"] * record["beta"], record["output"])


def test_kimi_linears_decay_is_dumped_as_it_was_used(tmp_path):
    folder, path = write_kimi_linear(tmp_path / "model"), tmp_path / "kda.txt"
    succeed("run", folder, "--ids", 5, "-n", 1, env={"K3_DEBUG_OUT": str(path)})

    weights = Weights.read(folder)
    embedded = weights["model.embed_tokens.weight"][5]
    x = embedded / np.sqrt(np.mean(embedded**2) + 1e-5)
    x *= weights["model.layers.0.input_layernorm.weight"]
    kda = weights.under("model.layers.0.self_attn")
    z = kda.project("f_b_proj", kda.project("f_a_proj", x)) + kda["dt_bias"]
    expected = (1 + np.exp(z[:32])) ** -np.exp(kda["A_log"].ravel()[0])
    # The embedding is held in 8 bits, which moves the logits by about 1%.
    np.testing.assert_allclose(dict(read_dump(path))["alpha"], expected, atol=0.02)


def test_rows_of_a_file_replace_the_embeddings(tiny_k3, tmp_path):
    others = prompt(10)
    path = tmp_path / "x0"
    Weights.read(tiny_k3)["model.embed_tokens.weight"][others].astype("<f4").tofile(path)
    expected = kimi_k3.forward(tiny_k3, others)["logits"][len(IDS) - 1 :].argmax(axis=1)
    env = {"K3_X0": str(path)}

    assert as_json(*run_arguments(tiny_k3), env=env)["ids"] == expected.tolist()
    too_long = colibri(*run_arguments(tiny_k3, tokens=5), "--json", env=env)
    assert_fails(too_long, f"{path} has 10 rows, but the run needs one for position 10")


@pytest.mark.parametrize(
    ("family", "env", "warning"),
    [
        ("tiny_k3", {"K3_VALIDATE_LAYER": "5"}, "layers run from 0 to 4"),
        ("tiny_k3", {"K3_VALIDATE_LAYER": "0", "K3_VALIDATE_TOKEN": "99"}, "ended before it"),
        ("tiny_granite", {"K3_DEBUG_OUT": "{out}"}, "not KDA"),
    ],
)
def test_nothing_to_dump_is_a_warning(request, tmp_path, family, env, warning):
    path = tmp_path / "dump"
    env = {name: value.format(out=path) for name, value in env.items()}
    arguments = run_arguments(request.getfixturevalue(family))
    process = succeed(*arguments, env=env | {"K3_VALIDATE_OUT": str(path)})
    assert process.stderr.count(warning) == 1
    assert not path.exists()


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"K3_X0": "0"}, "colibri verify"),
        ({"K3_X0": "{folder}/missing"}, "missing cannot be read"),
        ({"K3_X0": "{folder}/short"}, "has 5 bytes, which are not rows of 96 float32"),
        ({"K3_VALIDATE_LAYER": "first"}, "K3_VALIDATE_LAYER must be an integer"),
        ({"K3_VALIDATE_LAYER": "0", "K3_VALIDATE_TOKEN": "-1"}, "must be at least 0"),
        ({"K3_DEBUG_OUT": "{folder}/missing/kda"}, "kda cannot be written"),
    ],
)
def test_bad_values(tiny_k3, tmp_path, env, cause):
    (tmp_path / "short").write_bytes(bytes(5))
    env = {name: value.format(folder=tmp_path) for name, value in env.items()}
    assert_fails(colibri(*run_arguments(tiny_k3), env=env), cause)
