"""An engine that says what it is told to, and a text layer simple enough to read off the ids."""

import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from colibri_py import CallFragment, Model, Piece, ToolCall

ENGINE_STOP, TOKENIZER_STOP, CHAT_STOP, END_OF_THOUGHT, CALL = range(128, 133)
VOCAB_SIZE = 133
TOOL_CALL = ToolCall("weather", '{"city": "Paris"}')


class ScriptedEngine:
    """Gives every sequence the script's ids in turn. An exception in it is raised once for each."""

    vocab_size = VOCAB_SIZE
    stop_ids = frozenset({ENGINE_STOP})
    summary = "scripted"
    backend = SimpleNamespace(is_gpu=False, largest_buffer=2**62)
    plan = SimpleNamespace(cache_slots=1, streams_experts=True, expert_bytes=10**6)
    chunk = 10**6
    exact = False
    is_recurrent, windows = True, ()
    can_rewind = can_draw = False
    head = draft = None

    def __init__(self, script, context=1000):
        self.context = context
        self.context_reason = ""
        self.batches = []
        self.running = set()
        self.times_closed = 0
        self._rows = self._runs = 0
        self._script = script
        self._remaining = weakref.WeakKeyDictionary()

    @property
    def calls(self):
        return [span.ids for batch in self.batches for span in batch.spans]

    def close(self):
        self.times_closed += 1

    def script_for(self, prompt, progress):
        return self._script

    def run(self, batch, progress=None):
        self.batches.append(batch)
        self._runs += 1
        logits = [self._logits(span, batch.outputs, progress) for span in batch.spans]
        if progress:
            progress(1.0)
        return logits

    def with_state(self, work):
        """It has no memory to run out of."""

    def _logits(self, span, outputs, progress):
        self._rows += len(span.ids)
        logits = np.zeros((min(outputs, len(span.ids)), self.vocab_size), np.float32)
        if span.end == len(span.sequence.ids):
            if span.sequence not in self._remaining:
                self._remaining[span.sequence] = iter(self.script_for(span.ids, progress))
            token = next(self._remaining[span.sequence])
            if isinstance(token, BaseException):
                raise token
            logits[-1, ord(" ")], logits[-1, token] = 50, 100  # a space, if the token is forbidden
        return logits

    def commit(self, span, kept):
        span.sequence.computed = span.start + kept

    def streaming_counters(self):
        return self.counters()

    def counters(self):
        """Each token hits three experts, and each call misses one of 1,000 bytes."""
        return {
            "expert_hits": 3 * self._rows,
            "expert_misses": self._runs,
            "disk_bytes": 1000 * self._runs,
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
