"""The real command over a model that calls a tool in harmony, and answers once it has a result."""

from pathlib import Path

import colibri_py
from colibri_py import api
from colibri_py.cli import main
from colibri_py.text import load_chat_format, load_tokenizer
from tests.generate.scripted import ScriptedEngine
from tests.text.chats import spell
from tests.text.test_harmony import CALL, FACTS, FINAL, NEXT, PREAMBLE, THOUGHT


class HarmonyEngine(ScriptedEngine):
    stop_ids = frozenset()

    def __init__(self, tokenizer):
        super().__init__([], context=20_000)
        self.vocab_size = tokenizer.vocab_size
        self._tokenizer = tokenizer

    def script_for(self, prompt, progress):
        so_far = spell(self._tokenizer, prompt)
        reply = f'{THOUGHT}{PREAMBLE}Wait.{NEXT}{CALL}{{"n": 1}}<|call|>'
        if f"{THOUGHT}{PREAMBLE}Wait.{NEXT} to=functions.f" in so_far and "Sunny" in so_far:
            reply = f"{FINAL}It is sunny.<|return|>"
        return self._tokenizer.encode(reply, allow_control=True)


def _load(folder, *args, **kwargs):
    tokenizer = load_tokenizer(folder := Path(folder))
    chat_format = load_chat_format(folder, FACTS, tokenizer)
    return colibri_py.Model(folder, HarmonyEngine(tokenizer), tokenizer, chat_format)


if __name__ == "__main__":
    api.load_model = _load
    main()
