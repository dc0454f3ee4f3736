"""What a request to the Responses API asks of the model, in the shapes of a chat."""

import json

import pytest

from colibri_py import CallFragment, Piece
from colibri_py.errors import InputError
from colibri_py.server.responses import replies
from colibri_py.server.responses.requests import read_response
from colibri_py.server.served_model import ServedModel
from tests.generate.playback import PARAMETERS, playback_model

SHELL = {"type": "function", "name": "shell", "description": "Run.", "parameters": PARAMETERS}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch"'}
PATCH = {"type": "custom", "name": "apply_patch", "description": "Edit.", "format": GRAMMAR}
FIND = {"type": "function", "name": "find"}
DOCS = {"type": "namespace", "name": "mcp__docs", "description": "Manuals.", "tools": [FIND]}
TOOLS = [SHELL, PATCH, DOCS, {"type": "web_search"}, {"type": "image_generation"}]
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


class Recorder(ServedModel):
    def chat(self, chat, options):
        self.asked, self.options = chat, options
        return super().complete([0], {})


@pytest.fixture(scope="module")
def read():
    model = Recorder(playback_model(), "any")

    def read(**body):
        read_response({"input": "Hi", **body}, model)
        return model

    return read


def said(role, *texts):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": t} for t in texts]}


def thought(**fields):
    return {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": None, **fields}


def turn(text, reasoning, *calls):
    calls = [{"id": i, "function": {"name": name, "arguments": given}} for i, name, given in calls]
    fields = {"content": text, "reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", **fields}


def names(chat):
    return [tool["function"]["name"] for tool in chat.tools]


def test_a_request_of_codex(read):
    find = {"name": "find", "namespace": "mcp__docs", "arguments": "{}"}
    model = read(
        instructions="You are Codex.",
        input=[
            said("user", "<environment/>", "Fix it."),
            thought(content=[{"type": "reasoning_text", "text": "Look first."}]),
            said("assistant", "Looking."),
            {"type": "function_call", "call_id": "a", "name": "shell", "arguments": '{"path":"."}'},
            {"type": "function_call", "call_id": "b", **find},
            {"type": "function_call_output", "call_id": "a", "output": "a.py"},
            {"type": "function_call_output", "call_id": "b", "output": [IMAGE]},
            said("developer", "You may write."),
            thought(summary=[{"type": "summary_text", "text": "Now edit."}], content=None),
            {"type": "custom_tool_call", "call_id": "c", "name": "apply_patch", "input": "+x\n"},
            {"type": "custom_tool_call_output", "call_id": "c", "output": "Done"},
            thought(encrypted_content="another server's"),
        ],
        tools=TOOLS,
        tool_choice="auto",
        parallel_tool_calls=False,
        reasoning={"effort": "medium", "summary": "auto"},
        store=False,
        stream=True,
        include=["reasoning.encrypted_content"],
        prompt_cache_key="thread",
        client_metadata={"turn": "1"},
    )
    chat, no_image = model.asked, "[An image was left out here: this model reads only text.]"
    calls = ("a", "shell", '{"path":"."}'), ("b", "mcp__docs__find", "{}")
    assert chat.messages == [
        {"role": "system", "content": "You are Codex."},
        {"role": "user", "content": "<environment/>\n\nFix it."},
        turn("Looking.", "Look first.", *calls),
        {"role": "tool", "tool_call_id": "a", "content": "a.py"},
        {"role": "tool", "tool_call_id": "b", "content": no_image},
        {"role": "system", "content": "You may write."},
        turn("", "Now edit.", ("c", "apply_patch", {"input": "+x\n"})),
        {"role": "tool", "tool_call_id": "c", "content": "Done"},
    ]
    assert names(chat) == ["shell", "apply_patch", "mcp__docs__find"]
    shell, patch, find = (tool["function"] for tool in chat.tools)
    assert {"type": "function", **shell} == SHELL
    assert patch["description"].endswith(GRAMMAR["definition"])
    assert find["description"] == "Manuals."
    assert (chat.think, model.options) == ("medium", {})
    assert not chat.parallel_tool_calls


def test_sampling_and_what_is_enforced_are_passed_on(read):
    described = {"name": "file", "schema": PARAMETERS, "strict": True}
    model = read(
        tools=[SHELL | {"strict": True}],
        text={"format": {"type": "json_schema", **described}},
        max_output_tokens=20,
        temperature=0.5,
        top_p=0.9,
    )
    assert model.asked.response_format == {"type": "json_schema", "json_schema": described}
    assert model.asked.tools[0]["function"]["strict"] is True
    assert model.options == {"max_tokens": 20, "temperature": 0.5, "top_p": 0.9}


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ({"type": "function", "name": "shell"}, "shell"),
        ({"type": "custom", "name": "apply_patch"}, "apply_patch"),
        ({"type": "function", "name": "find", "namespace": "mcp__docs"}, "mcp__docs__find"),
        ({"type": "function", "name": "mcp__docs.find"}, "mcp__docs__find"),
    ],
)
def test_a_choice_names_a_tool(read, choice, name):
    assert read(tools=TOOLS, tool_choice=choice).asked.tool_choice["function"] == {"name": name}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [choice, TOOLS[-1]]}
    chat = read(tools=TOOLS, tool_choice=allowed).asked
    assert (names(chat), chat.tool_choice) == ([name], "required")


def test_items_may_bring_tools_and_the_use_of_built_in_ones(read):
    more = {"type": "additional_tools", "role": "developer", "tools": [DOCS]}
    search = {"type": "web_search_call", "action": {"type": "search", "query": "Lima"}}
    chat = read(input=[more, search, said("user", "So?")], tools=[SHELL]).asked
    assert names(chat) == ["shell", "mcp__docs__find"]
    assert json.loads(chat.messages[0]["content"]) == search


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt is not supported"),
        ({"background": True}, "background is not supported"),
        ({"response_format": {"type": "json_object"}}, "response_format is not supported"),
        ({"input": None}, "input is missing"),
        ({"input": []}, "input is empty"),
        ({"input": 3}, "input must be a string or a list of items"),
        ({"input": [{"id": "msg_1"}]}, "input[0]: item_reference is not supported"),
        ({"input": [{"type": "compaction"}]}, "input[0]: items of type 'compaction'"),
        ({"input": [{"type": ["message"]}]}, "input[0]: the type of an item"),
        ({"input": [{"role": "robot", "content": "?"}]}, "input[0].role must be one of"),
        ({"input": [{"type": "function_call", "call_id": "a"}]}, "input[0].name is missing"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "only text is supported"),
        ({"tools": [{"type": "function", "function": SHELL}]}, "tools[0].name is missing"),
        ({"tools": [DOCS | {"tools": [3]}]}, "tools[0].tools[0] must be an object"),
        ({"tools": [DOCS, FIND | {"name": "mcp__docs__find"}]}, "two tools would both be called"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "built-in tools are not"),
        ({"tools": TOOLS, "tool_choice": FIND}, "tool_choice names 'find'"),
        ({"tools": TOOLS[3:], "tool_choice": "required"}, "no function or custom tool"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format.type must be one of"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema must be an object"),
        ({"top_logprobs": 21}, "top_logprobs: Input should be less than or equal to 20"),
        ({"max_output_tokens": 0}, "max_output_tokens: Input should be greater"),
        ({"min_tokens": 5}, "min_tokens is not supported"),
        ({"regex": "a", "text": {"format": {"type": "json_object"}}}, "regex and text.format"),
        ({"reasoning": {"effort": "some"}}, "the effort must be one of"),
    ],
)
def test_a_refusal_names_its_cause(read, body, cause):
    with pytest.raises(InputError) as caught:
        read(**body)
    assert cause in str(caught.value)


def test_a_hint_that_has_no_effect_is_logged(read, caplog):
    read(text={"verbosity": "low"}, reasoning={"context": "all_turns"}, truncation="auto")
    for name in ("text.verbosity", "reasoning.context", "truncation"):
        assert f"{name} has no effect" in caplog.text


@pytest.mark.parametrize(
    ("body", "count"),
    [({}, None), ({"include": ["message.output_text.logprobs"]}, 0), ({"top_logprobs": 3}, 3)],
)
def test_either_field_asks_for_logprobs(read, body, count):
    assert read(**body).options.get("logprobs") == count


def test_a_custom_call_that_is_held_back_leaves_no_long_silence(monkeypatch):
    reply = read_response({"input": "Hi", "tools": TOOLS}, Recorder(playback_model(), "any"))
    piece = Piece(call_fragments=(CallFragment(0, "apply_patch", '{"input": "'),))
    assert list(reply.piece(piece)) == []
    monkeypatch.setattr(replies, "_LONGEST_SILENCE_S", -1)
    (event,) = reply.piece(piece)
    assert event.startswith("event: response.in_progress\n")
