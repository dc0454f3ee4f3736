"""Which experts real models chose, for simulations of the cache."""

import json
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.workloads import GRANITE_ID
from colibri_py.api import load_model
from colibri_py.options import Settings
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.hook import Hook
from colibri_py.runtime.tensor import Tensor

REPLY_TOKENS = 300
_PROMPTS = (
    "Write a long story about a lighthouse keeper who finds a letter in a bottle.",
    "Write a Python module with a binary search tree: insert, delete, traversal and tests.",
    "Erkläre ausführlich, wie es zur Französischen Revolution kam und was aus ihr folgte.",
    "Derive the formula for the sum of a geometric series step by step, and work three examples.",
)

Token = list[list[int]]  # each layer's experts, the best first


class Turn(NamedTuple):
    prompt: list[Token]
    reply: list[Token]


class _Recorder(Hook):
    def __init__(self) -> None:
        self.rows: defaultdict[str, list[list[int]]] = defaultdict(list)  # by router

    def tensor(self, g: Graph, name: str, tensor: Tensor) -> Tensor:
        if name.endswith("expert_ids"):
            backend = g.backend
            g.pause(
                lambda ids: self.rows[name].extend(backend.read(ids, np.int32).tolist()), tensor
            )
        return tensor


def granite_turns(kept_in: Path) -> list[Turn]:
    """Those of the real Granite, which is run only if the file is not there yet."""
    if not kept_in.exists():
        kept_in.write_text(json.dumps(_record()))
    return [Turn(*turn) for turn in json.loads(kept_in.read_text())]


def _record() -> list[Turn]:
    recorder, turns = _Recorder(), []
    with load_model(GRANITE_ID, Settings("cpu", bits=8, ctx=1024), hook=recorder) as model:
        for prompt in _PROMPTS:
            recorder.rows.clear()
            messages = [{"role": "user", "content": prompt}]
            result = model.chat(messages, max_tokens=REPLY_TOKENS, temperature=0.7, seed=0)
            tokens = list(map(list, zip(*recorder.rows.values(), strict=True)))
            turns.append(Turn(tokens[: len(result.prompt_ids)], tokens[len(result.prompt_ids) :]))
    return turns
