"""The trained Granite and SmolLM2 as GGUF files, against transformers on the same values."""

import gc
import shutil
import zlib

import pytest

from colibri_py.hub.locate import locate
from tests.conftest import GRANITE_ID
from tests.engine.running import assert_close, greedy, load
from tests.models.test_real_granite import TOKENS, run_transformers
from tests.support.gguf_files import GraniteMoe, Llama

pytestmark = pytest.mark.real_model


def quantizable(name):
    """The `gguf` package can round trained weights only to the simple types."""
    return ("Q4_0", "Q8_0", "Q4_1")[zlib.crc32(name.encode()) % 3] if "blk" in name else "Q8_0"


@pytest.mark.parametrize(
    ("family", "name"),
    [(Llama, "HuggingFaceTB/SmolLM2-135M-Instruct"), (GraniteMoe, GRANITE_ID)],
    ids=["smollm", "granite"],
)
def test_exact_gives_the_tokens_and_logits_of_the_dequantized_weights(tmp_path, family, name):
    converter = family(locate(name), quantizable)
    model, twin = converter.write(tmp_path / "model.gguf"), converter.write_twin(tmp_path / "twin")
    del converter  # Each copy of Granite in float32 takes 5 GB.
    ids, expected_tokens, expected_logits = run_transformers(twin)
    gc.collect()
    shutil.rmtree(twin)

    tokens, logits = greedy(load(model, bits=None, threads=2), ids, TOKENS)

    assert tokens == expected_tokens
    assert_close(logits, expected_logits)
