"""The families that transformers has, against it. It is a dependency of these tests alone."""

from functools import partial

import numpy as np
import pytest

from tests.engine.running import assert_close, load, prefill_then_decode, prompt
from tests.support.tiny_families import write_glm, write_kimi_linear, write_olmoe

WRITERS = {
    "olmoe": write_olmoe,
    "olmoe-normalized": partial(write_olmoe, norm_topk_prob=True, clip_qkv=None),
    "kimi_linear": write_kimi_linear,
    "glm_moe_dsa": write_glm,
}


@pytest.mark.parametrize("name", WRITERS)
def test_logits_of_a_model_that_transformers_saved(tmp_path, name):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers", minversion="5.11")
    written, saved = WRITERS[name](tmp_path / "written"), tmp_path / "saved"
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        written, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), "transformers does not take this for the published layout"
    model.save_pretrained(saved)
    ids = prompt(40)
    with torch.no_grad():
        expected = np.asarray(model(torch.tensor([ids])).logits[0])

    for folder in written, saved:
        assert_close(prefill_then_decode(load(folder), ids, decoded=20), expected)
