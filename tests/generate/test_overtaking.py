"""Streams that take turns at one model, on its default settings."""

import inspect
from pathlib import Path

import pytest

import colibri_py
from colibri_py.runtime.backend import Backend
from tests.engine.running import prompt

SAMPLED = {"temperature": 2, "max_tokens": 8}


@pytest.mark.parametrize("loses_state", [False, True])
@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize("name", ["tiny_k3", "tiny_granite"])
def test_seeded_streams_in_turns_give_what_each_gives_alone(request, name, reuse, loses_state):
    model = colibri_py.load(request.getfixturevalue(name), reuse=reuse)
    prompts = [prompt(125), prompt(125) + prompt(2), prompt(9)]
    alone = [model.generate(ids, seed=n, **SAMPLED).ids for n, ids in enumerate(prompts)]
    streams = [model.stream(ids, seed=n, **SAMPLED) for n, ids in enumerate(prompts)]
    for _ in range(SAMPLED["max_tokens"]):
        for stream in streams:
            next(stream, None)
            if loses_state:
                stream._reply.sequence.drop_state()
    assert [stream.result.ids for stream in streams] == alone


def test_a_finished_stream_holds_no_page(tiny_granite):
    model = colibri_py.load(tiny_granite, reuse=False)
    streams = [model.stream(prompt(130), max_tokens=2) for _ in range(3)]
    for stream in streams:
        stream.run_to_end()
    assert model._engine.with_state(lambda room: room.store.pages[None].blocks()) == {}


def test_a_token_passes_few_frames(tiny_granite, monkeypatch):
    package, depths, compile = str(Path(colibri_py.__file__).parent), [], Backend.compile

    def counting(backend, recording):
        step = compile(backend, recording)

        def run():
            depths.append(sum(frame.filename.startswith(package) for frame in inspect.stack(0)))
            step()

        return run

    monkeypatch.setattr(Backend, "compile", counting)
    stream = colibri_py.load(tiny_granite, backend="cpu").stream(prompt(3))
    next(stream)
    depths.clear()
    next(stream)
    assert depths == [7]
