"""Whatever is wrong, the command gives one message, a non-zero exit and no traceback."""

import json

import pytest

from tests.cli.command import assert_fails, colibri


def run(folder):
    return colibri("run", folder, "--ids", "1 2 3", "-n", 2)


def weight_map(folder):
    return json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]


def locate_head(folder):
    """The name of the output matrix, and its shard."""
    shards = weight_map(folder)
    name = next(name for name in shards if name.endswith("lm_head.weight"))
    return name, folder / shards[name]


def read_header(shard):
    content = shard.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), bytearray(content[end:])


def write_shard(shard, header, data):
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    shard.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)


def test_a_missing_folder(tmp_path):
    assert_fails(run(tmp_path / "absent"), "absent")


def test_a_missing_shard(bare_k3):
    _, shard = locate_head(bare_k3)
    shard.unlink()
    assert_fails(run(bare_k3), shard.name)


def test_a_short_shard(bare_k3):
    _, shard = locate_head(bare_k3)
    shard.write_bytes(shard.read_bytes()[:-100])
    assert_fails(run(bare_k3), shard.name)


def test_a_wrong_shape(bare_k3):
    name, shard = locate_head(bare_k3)
    header, data = read_header(shard)
    header[name]["shape"].reverse()
    write_shard(shard, header, data)
    assert_fails(run(bare_k3), "lm_head.weight")


def test_a_logit_that_is_not_finite(bare_k3):
    name, shard = locate_head(bare_k3)
    header, data = read_header(shard)
    start = header[name]["data_offsets"][0]
    data[start : start + 4] = b"\xff" * 4  # NaN in every float format
    write_shard(shard, header, data)
    assert_fails(
        colibri("run", bare_k3, "--ids", 1, "--bits", 32, "--threads", 1, "--backend", "cpu"),
        "finite",
    )


def test_an_unknown_model_type(bare_k3):
    (bare_k3 / "config.json").write_text('{"model_type": "abacus"}')
    assert_fails(run(bare_k3), "abacus")


@pytest.mark.parametrize(
    ("command", "arguments", "cause"),
    [
        ("run", ["--ids", "1 999999"], "999999 is out of range"),
        ("run", ["--ids", "1 2 3 4 5", "--ctx", 4], "context of 4"),
        ("run", ["Hello"], "needs a tokenizer"),
        ("bench", ["-p", 4, "-n", 1, "--ctx", 4], "context of 4"),
    ],
)
def test_a_request_that_the_model_cannot_take(bare_k3, command, arguments, cause):
    assert_fails(colibri(command, bare_k3, *arguments), cause)


def test_asking_a_model_to_think_that_cannot(tiny_granite):
    assert_fails(colibri("run", tiny_granite, "Hi", "--think", "high"), "think")
