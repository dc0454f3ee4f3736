"""Each limit that docs/formats.md puts on a model's files, passed by the least that it can be.

The command runs in a process of its own, whose memory and processor time the system caps.
"""

import json
import os
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest

from tests.cli.command import TIMEOUT_S, assert_fails, colibri
from tests.inputs.using import edit_json
from tests.support.forks import forks
from tests.weights.test_safetensors import ENTRY, content

INDEX = "model.safetensors.index.json"
MOST_MEMORY_BYTES = 1_000_000_000
MOST_PROCESSOR_S = 20


def run_capped(folder):
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_PROCESSOR_S, MOST_PROCESSOR_S))
    if sys.platform == "linux":  # macOS does not enforce it
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY_BYTES, MOST_MEMORY_BYTES))
    return colibri("run", folder, "Hi")


def sized(name, size, folder, opening=b""):
    (folder / name).write_bytes(opening)
    os.truncate(folder / name, size)  # sparse


def written(name, make, folder):
    (folder / name).write_bytes(make())


def config(folder, **changes):
    edit_json(folder / "config.json", **changes)


def normalizer(folder, pattern, replacement, characters=None):
    """As the only step. `characters` is the length that the steps' JSON is padded to."""
    step = {"type": "Replace", "pattern": {"String": pattern}, "content": replacement}
    if characters:
        step["pattern"]["String"] += "x" * (characters - len(json.dumps([step, None, None])))
    edit_json(folder / "tokenizer.json", normalizer=step, pre_tokenizer=None, post_processor=None)


def index_of_shards(count):
    return json.dumps({"weight_map": {n: f"{n}.safetensors" for n in range(count)}}).encode()


def values(count):
    return b"[" + b"0," * (count - 1) + b"0]"


def header_of_values(count):
    return len(text := values(count)).to_bytes(8, "little") + text


# What passes a limit, and what the message must say.
CASES = {
    "index": (partial(sized, INDEX, 200_000_001), "index.json has 200,000,001 bytes"),
    "tokenizer": (partial(sized, "tokenizer.json", 200_000_001), "r.json has 200,000,001 bytes"),
    "settings": (partial(sized, "config.json", 16_000_001), "config.json has 16,000,001 bytes"),
    "tiktoken": (partial(sized, "tiktoken.model", 16_000_001), "model has 16,000,001 bytes"),
    "nesting": (
        partial(config, unused=json.loads("[" * 64 + "]" * 64)),
        "config.json is nested more than 64 levels",
    ),
    "header": (
        partial(
            sized, "model.safetensors", 100_000_009, opening=(100_000_001).to_bytes(8, "little")
        ),
        "model.safetensors is not a safetensors file",
    ),
    "values": (
        partial(written, INDEX, partial(values, 8_000_001)),
        "index.json holds more than 8,000,000 JSON values",
    ),
    "values in a header": (
        partial(written, "model.safetensors", partial(header_of_values, 8_000_001)),
        "model.safetensors holds more than 8,000,000 JSON values",
    ),
    "shards": (partial(written, INDEX, partial(index_of_shards, 10_001)), "than 10,000 shards"),
    "dimensions": (
        partial(written, "model.safetensors", lambda: content({"a": ENTRY | {"shape": [1] * 17}})),
        "more than 16 dimensions",
    ),
    "layers": (partial(config, num_hidden_layers=513), "is 513: the limit is 512"),
    "experts": (partial(config, num_local_experts=8193), "is 8193: the limit is 8,192"),
    "positions": (partial(config, max_position_embeddings=2**31), "the limit is 2,147,483,647"),
    "a size": (partial(config, vocab_size=2**22 + 1), "is 4194305: the limit is 4,194,304"),
    "a matrix": (partial(config, head_dim=2**20 + 1), "4,194,308 by 128, but the limit"),
    "a list": (partial(config, layer_types=["full_attention"] * 4097), "limit is 4,096 items"),
    "steps": (
        partial(normalizer, pattern="x", replacement="", characters=10_001),
        "more than 10,000 characters",
    ),
    "growth": (partial(normalizer, pattern="x", replacement="y" * 64), "more than 64 times"),
}


@pytest.mark.parametrize("limit", CASES)
def test_just_past_a_limit(folder, limit):
    exceed, cause = CASES[limit]
    exceed(folder)
    if (folder / INDEX).exists():  # which is not read beside a single file
        (folder / "model.safetensors").unlink()
    with ProcessPoolExecutor(1, forks()) as process:
        assert_fails(process.submit(run_capped, folder).result(TIMEOUT_S), cause)
