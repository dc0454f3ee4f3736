"""A GGUF file that is three times the budget runs inside it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.gguf_files import GraniteMoe, Type, random_blocks
from tests.support.tiny_models import write_granite

RAM_GB = 0.37
LAYERS, WIDTH, EXPERTS, EXPERT_WIDTH = 24, 2048, 20, 512

RUN = """
import json, re, sys
from pathlib import Path
from colibri_py.engine import load_engine
from colibri_py.options import Settings
from tests.engine.running import Driven, greedy

settings = Settings("cpu", exact=True, threads=2, ctx=64, ram=json.loads(sys.argv[2]))
engine = Driven(load_engine(Path(sys.argv[1]), settings))
tokens, logits = greedy(engine, [5, 9, 200], 3)
peak = int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024
streams = [bool(engine.plan.streamed_layers), engine.plan.cache_slots is not None]
print(json.dumps({"results": [tokens, logits.tolist()], "peak": peak, "streams": streams}))
"""


def write_large(folder):
    """Each matrix is a run of one pool of random blocks, which is quick to make."""
    converter = GraniteMoe(write_granite(folder / "release", num_hidden_layers=1))
    sizes = {
        "block_count": LAYERS,
        "embedding_length": WIDTH,
        "feed_forward_length": EXPERT_WIDTH,
        "expert_count": EXPERTS,
        "attention.head_count": WIDTH // 32,
        "attention.head_count_kv": WIDTH // 32,
    }
    converter.metadata |= {f"granitemoe.{key}": size for key, size in sizes.items()}
    kinds = Type.Q4_K, Type.Q6_K
    pools = {kind: random_blocks((90_000, 256), kind, 2 * WIDTH**-0.5) for kind in kinds}
    rng = np.random.default_rng(0)

    def add(name, kind, *shape):
        first = rng.integers(5000)
        blocks = pools[kind][first : first + np.prod(shape) // 256]
        converter.tensors[f"{name}.weight"] = kind, blocks.reshape(*shape[:-1], -1)

    add("token_embd", Type.Q6_K, 323, WIDTH)
    converter.add("output_norm.weight", rng.normal(size=WIDTH))
    for layer in range(LAYERS):
        name, varying = f"blk.{layer}", kinds[layer % 2]
        for norm in "attn_norm", "ffn_norm":
            converter.add(f"{name}.{norm}.weight", np.ones(WIDTH))
        converter.add(f"{name}.ffn_gate_inp.weight", rng.normal(size=(EXPERTS, WIDTH)) / 30)
        for role in "q", "k", "v", "output":
            add(f"{name}.attn_{role}", varying if role == "v" else Type.Q4_K, WIDTH, WIDTH)
        for role in "gate", "up":
            add(f"{name}.ffn_{role}_exps", Type.Q4_K, EXPERTS, EXPERT_WIDTH, WIDTH)
        add(f"{name}.ffn_down_exps", varying, EXPERTS, WIDTH, EXPERT_WIDTH)
    return converter.write(folder / "model.gguf")


def run(model, ram):
    command = [sys.executable, "-c", RUN, model, json.dumps(ram)]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_experts_and_trunk_stream_within_ram_and_change_no_bit(tmp_path):
    model = write_large(tmp_path)
    assert model.stat().st_size >= 3 * RAM_GB * 1e9
    streamed, resident = run(model, RAM_GB), run(model, None)
    model.unlink()
    assert (streamed["streams"], resident["streams"]) == ([True, True], [False, False])
    assert streamed["peak"] <= RAM_GB * 1e9
    assert streamed["results"] == resident["results"]
