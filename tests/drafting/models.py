"""For the drafters that are models: a gate that takes all they offer, and edits to checkpoints."""

import numpy as np
from safetensors.numpy import save_file

from colibri_py.generate.drafting.copies import Copies
from colibri_py.generate.drafting.draft_model import ModelDrafter
from colibri_py.generate.drafting.head import HeadDrafter
from tests.drafting.oracle import free_drafts, outcome
from tests.reference.formats import decode_bf16
from tests.reference.weights import read_safetensors

GREEDY = {"temperature": 0, "logprobs": 0, "max_tokens": 24, "logit_bias": {0: -100}}


def only_models_draft(monkeypatch, most=3):
    free_drafts(monkeypatch)
    monkeypatch.setattr(Copies, "chances", lambda *_: [])
    for drafter in HeadDrafter, ModelDrafter:
        monkeypatch.setattr(drafter, "cost", lambda _, count, pass_s: 0 if count <= most else 99)


def tensors_of(folder):
    stored, _ = read_safetensors(folder / "model.safetensors")
    return {
        name: decode_bf16(each).astype(np.float32) if each.dtype == np.uint16 else each.copy()
        for name, each in stored.items()
    }


def rewrite(folder, tensors):
    save_file(tensors, folder / "model.safetensors")
    return folder


def drafted(plain, drafting, ids, **options):
    """The result, having checked that it is the undrafted one."""
    result = drafting.generate(ids, **GREEDY | options)
    assert outcome(result) == outcome(plain.generate(ids, **GREEDY | options))
    return result
