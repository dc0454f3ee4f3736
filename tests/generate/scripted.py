"""An engine that says what it is told to, and a text layer simple enough to read off the ids."""

from pathlib import Path

import numpy as np

from colibri_py import CallFragment, Model, Piece, ToolCall

ENGINE_STOP, TOKENIZER_STOP, CHAT_STOP, END_OF_THOUGHT, CALL = range(128, 133)
VOCAB_SIZE = 133
TOOL_CALL = ToolCall("weather", '{"city": "Paris"}')


class ScriptedEngine:
    """Favours the script's ids in turn, from its start after every reset. Raises its exceptions."""

    vocab_size = VOCAB_SIZE
    stop_ids = frozenset({ENGINE_STOP})
    summary = "scripted"
    backend_name = "cpu"

    def __init__(self, script, context=1000):
        self.context = context
        self.context_reason = ""
        self.calls = []
        self.times_closed = 0
        self._script = script
        self._remaining = iter(())

    def reset(self):
        self._remaining = iter(self._script)

    def close(self):
        self.times_closed += 1

    def forward(self, ids, *, all_logits=False, progress=None):
        self.calls.append(list(ids))
        token = next(self._remaining)
        if isinstance(token, BaseException):
            raise token
        if progress:
            progress(1.0)
        logits = np.zeros((len(ids) if all_logits else 1, VOCAB_SIZE), np.float32)
        logits[-1, token] = 100
        return logits

    def counters(self):
        """Each token hits three experts, and each call misses one of 1,000 bytes."""
        return {
            "expert_hits": 3 * sum(map(len, self.calls)),
            "expert_misses": len(self.calls),
            "disk_bytes": 1000 * len(self.calls),
        }


class AsciiTokenizer:
    vocab_size = VOCAB_SIZE
    stop_ids = frozenset({TOKENIZER_STOP})

    def encode_prompt(self, text):
        return list(text.encode("ascii"))


class AsciiChatFormat:
    stop_ids = frozenset({CHAT_STOP})

    def render(self, request):
        return list(request.messages[-1]["content"].encode("ascii"))

    def parser(self, request, prompt_ids):
        return AsciiParser()


class AsciiParser:
    """Text is reasoning up to END_OF_THOUGHT. A "~" waits, as half a character would."""

    def __init__(self):
        self._thinking = True
        self._held = ""
        self._calls = 0

    def push(self, token):
        if token == END_OF_THOUGHT:
            self._thinking = False
            return Piece()
        if token == CALL:
            fragment = CallFragment(self._calls, TOOL_CALL.name, TOOL_CALL.arguments, is_last=True)
            self._calls += 1
            return Piece(tool_calls=(TOOL_CALL,), call_fragments=(fragment,))
        self._held += chr(token)
        return Piece() if chr(token) == "~" else self.finish()

    def finish(self):
        text, self._held = self._held, ""
        return Piece(reasoning=text) if self._thinking else Piece(text=text)


def script(*parts):
    """Spell strings out as ASCII ids, and keep all else."""
    return [
        token for part in parts for token in (part.encode() if isinstance(part, str) else [part])
    ]


def chat_model(engine):
    return Model(Path("scripted"), engine, AsciiTokenizer(), AsciiChatFormat())


def ids_model(engine):
    return Model(Path("scripted"), engine, None, None)
