"""The real command over a model that thinks, and then repeats the whole conversation."""

import itertools
import time
from pathlib import Path

import colibri_py
from colibri_py import api
from colibri_py.cli import main
from tests.generate import scripted
from tests.generate.scripted import CHAT_STOP, END_OF_THOUGHT, script

THOUGHT = "Let me <b>see</b>."


def _for_ever():
    for token in itertools.cycle(b"and on "):
        time.sleep(0.005)
        yield token


class TalkerEngine(scripted.ScriptedEngine):
    def script_for(self, prompt, progress):
        text = bytes(prompt).decode()
        if text.endswith("go on"):
            return itertools.chain(script(THOUGHT, END_OF_THOUGHT), _for_ever())
        ending = colibri_py.ComputeError("the drive broke") if text.endswith("fail") else CHAT_STOP
        return script(THOUGHT, END_OF_THOUGHT, text, ending)


class WholeChatFormat(scripted.AsciiChatFormat):
    def render(self, request):
        parts = [message["content"] for message in request.messages]
        parts = [f"think {request.think}", *parts] if request.think else parts
        return list("|".join(parts).encode("ascii", errors="replace"))


def _load(*args, **kwargs):
    engine = TalkerEngine([], context=20_000)
    return colibri_py.Model(Path("talker"), engine, scripted.AsciiTokenizer(), WholeChatFormat())


if __name__ == "__main__":
    api.load_model = _load
    main()
