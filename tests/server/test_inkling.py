"""A turn of Inkling's through each API, and back again as history."""

from pathlib import Path

import pytest

from colibri_py import Model, api
from colibri_py.cli import main
from tests.generate.scripted import ScriptedEngine
from tests.server.process import serving
from tests.text.chats import spell, user
from tests.text.enforcing import tool
from tests.text.test_inkling import END_TURN, LONG, MODEL, Inkling, call, said, thought, turn

REPLY = turn(thought("Hm."), said("So"), call("write", LONG), call("list", {})) + END_TURN


def scripted_model(folder, *args, **kwargs):
    """It always writes REPLY, and leaves its latest prompt in `folder`."""
    folder = Path(folder)
    inkling = Inkling(folder)

    class Engine(ScriptedEngine):
        vocab_size, stop_ids = inkling.tokenizer.vocab_size, frozenset()

        def script_for(self, prompt, progress):
            (folder / "prompt").write_bytes(spell(inkling.tokenizer, prompt).encode())
            return inkling.tokenizer.encode(REPLY, allow_control=True)

    return Model(folder, Engine([], context=4000), inkling.tokenizer, inkling.format)


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inkling")
    with serving(folder, module="tests.server.test_inkling") as server:

        def ask(path, **body):
            response = server.http.post(f"/v1/{path}", json=body)
            assert response.status_code == 200, response.text
            return response, (folder / "prompt").read_bytes().decode()

        yield ask


def chat_completions(answer):
    message = answer["choices"][0]["message"]
    ids = [each["id"] for each in message["tool_calls"]]
    return [message, *({"role": "tool", "tool_call_id": each, "content": "ok"} for each in ids)]


def messages(answer):
    ids = [block["id"] for block in answer["content"] if block["type"] == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": each, "content": "ok"} for each in ids]
    return [{"role": "assistant", "content": answer["content"]}, user(results)]


def responses(answer):
    ids = [item["call_id"] for item in answer["output"] if item["type"] == "function_call"]
    results = [{"type": "function_call_output", "call_id": each, "output": "ok"} for each in ids]
    return [*answer["output"], *results]


@pytest.mark.parametrize(
    ("path", "key", "declared", "with_results"),
    [
        ("chat/completions", "messages", tool("write", {}), chat_completions),
        ("messages", "messages", {"name": "write", "input_schema": {}}, messages),
        ("responses", "input", {"type": "function", "name": "write", "parameters": {}}, responses),
    ],
)
def test_the_next_prompt_goes_on_from_the_reply(ask, path, key, declared, with_results):
    body = {"tools": [declared], "max_tokens": 500, key: [user("Hi")]}
    response, first = ask(path, **body)
    _, second = ask(path, **body | {key: [user("Hi"), *with_results(response.json())]})
    results = f"<|message_tool|>write{said('ok')}<|message_tool|>list{said('ok')}"
    assert "tool_declare" in first
    assert second == first + REPLY + results + MODEL

    events = ask(path, **body, stream=True)[0].text
    assert '"list"' in events and "<|" not in events
    assert events.count("data: ") > len(LONG["content"]) / 2


if __name__ == "__main__":
    api.load_model = scripted_model
    main()
