"""The trained Granite, against transformers and through the command."""

import gc

import pytest

from tests.cli.command import succeed
from tests.conftest import GRANITE_ID
from tests.engine.running import assert_close, greedy, load

pytestmark = pytest.mark.real_model

QUESTION = "Why is the sky blue?"
TOKENS = 24


def run_transformers(folder):
    """The prompt's ids, the greedy tokens, and the logits that chose them."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": QUESTION}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    output = model.generate(
        **inputs,
        max_new_tokens=TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    ids = inputs["input_ids"][0].tolist()
    return ids, output.sequences[0, len(ids) :].tolist(), torch.cat(output.logits).numpy()


def test_exact_gives_the_tokens_and_logits_of_transformers(granite):
    ids, expected_tokens, expected_logits = run_transformers(granite)
    gc.collect()  # each copy of the model takes 5 GB

    tokens, logits = greedy(load(granite, threads=2), ids, TOKENS)

    assert tokens == expected_tokens
    assert_close(logits, expected_logits)


@pytest.mark.usefixtures("granite")
@pytest.mark.parametrize(("options", "bits"), [((), 8), (("--bits", 4), 4)])
def test_the_command_explains_the_blue_sky(options, bits):
    process = succeed("run", GRANITE_ID, QUESTION, "--temp", 0, *options, apart=True)

    assert "scattering" in process.stdout.lower()
    assert f"{bits} bits" in process.stderr
