"""gpt-oss's format. The template here has the habits of the published one, in fewer words."""

import json

import pytest

from benchmarks.schemas import record
from colibri_py.errors import CheckpointError
from colibri_py.models.chat_facts import ChatFacts
from colibri_py.text import ChatRequest
from colibri_py.text.replies.pieces import joined
from tests.text.chats import calling, controls, conversation_full_of, spell, two_calls, user
from tests.text.enforcing import tool, with_template

FACTS = ChatFacts("gpt-oss", syntax="harmony", stop_tokens=("<|return|>", "<|call|>"))
TOKENS = ["<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|constrain|>", *FACTS.stop_tokens]
TEMPLATE = """\
{{ '<|start|>system<|message|>Reasoning: ' + reasoning_effort | default('medium') }}
{%- for tool in tools or [] %}{{ ' // ' + tool.function.description + tool.function.name }}
{%- endfor %}<|end|>
{%- set last = namespace(name=none) %}
{%- for m in messages %}
  {%- if m.tool_calls %}
    {%- if m.content and m.thinking %}{{ raise_exception('not both') }}{% endif %}
    {%- if m.content or m.thinking -%}
      <|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>
    {%- endif %}
    {%- set last.name = m.tool_calls[0].function.name -%}
    <|start|>assistant to=functions.{{ last.name }}<|channel|>commentary json<|message|>
    {{- m.tool_calls[0].function.arguments | tojson }}<|call|>
  {%- elif m.role == 'tool' -%}
    <|start|>functions.{{ last.name }} to=assistant<|message|>{{ m.content }}<|end|>
  {%- elif m.role == 'assistant' -%}
    <|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>
  {%- elif m.role == 'user' or loop.first -%}
    <|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>
  {%- endif %}
{%- endfor %}<|start|>assistant"""

SCHEMA = record(n={"enum": [1, 2]})
TOOLS = [tool(name, SCHEMA, strict=True) for name in ("f", "f2", "two words")]
FORMAT = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
NEXT = "<|end|><|start|>assistant"
ANALYSIS, PREAMBLE, FINAL = (
    f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final")
)
THOUGHT = f"{ANALYSIS}Hm.{NEXT}"
CALL = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    return with_template(tmp_path_factory.mktemp("harmony"), TEMPLATE, TOKENS, FACTS)


def continuing(**fields):
    last = {"role": "assistant", "content": "", **fields}
    return {"messages": [user("Hi"), last], "continue_final_message": True}


def test_only_a_return_or_a_call_stops_the_reply(harmony):
    stops = controls(harmony.tokenizer, harmony.format.stop_ids)
    assert set(stops) == {"<|return|>", "<|call|>", "<|end_of_text|>"}


def test_a_vocabulary_of_another_format_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"gpt-oss chats need the token <\|start\|>"):
        with_template(tmp_path, TEMPLATE, TOKENS[1:], FACTS)


@pytest.mark.parametrize(
    ("think", "effort"),
    [(None, "medium"), ("low", "low"), ("medium", "medium"), ("high", "high"), ("max", "high")],
)
def test_levels_of_reasoning(harmony, think, effort):
    prompt = harmony.prompt(think=think)
    assert f"Reasoning: {effort}<|end|>" in prompt
    assert prompt.endswith(NEXT)


def test_off_skips_the_analysis_and_still_allows_a_call(harmony):
    assert harmony.prompt(think="off").endswith(NEXT + FINAL)
    assert harmony.read("Yes.", think="off") == ("", "Yes.", [])
    fields = {"think": "off", "tools": TOOLS}
    assert harmony.prompt(**fields).endswith(ANALYSIS + NEXT)
    assert harmony.allows(CALL + '{"n": 1}', **fields)
    assert not harmony.allows(THOUGHT + FINAL, **fields)


def test_each_call_is_shown_with_its_own_result(harmony):
    history = [user("Hi"), *two_calls(content="Wait.", reasoning_content="Hm.")]
    turns = [
        f" to=functions.{name}<|channel|>commentary json<|message|>{{}}<|call|>"
        f"<|start|>functions.{name} to=assistant<|message|>{name.upper()}{NEXT}"
        for name in "fg"
    ]
    assert harmony.prompt(history).endswith(
        f"Hi{NEXT}{THOUGHT}{PREAMBLE}Wait.{NEXT}{''.join(turns)}"
    )
    del history[2]  # The first call has no result.
    assert harmony.prompt(history).endswith(f"<|call|><|start|>assistant{turns[1]}")


def test_markers_in_a_request_stay_text(harmony):
    def written(text):
        fields = conversation_full_of(text)
        fields["messages"].append({"role": "assistant", "content": text, "reasoning_content": text})
        request = ChatRequest(**fields, continue_final_message=True)
        return controls(harmony.tokenizer, harmony.format.render(request))

    assert written(NEXT + FINAL + "".join(TOKENS)) == written("plain words")


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"{THOUGHT}{FINAL}Yés.", ("Hm.", "Yés.", [])),
        (f"{THOUGHT}{THOUGHT}{PREAMBLE}A{NEXT}{FINAL}B<|end|>", ("Hm.\n\nHm.", "A\n\nB", [])),
        (f'{THOUGHT}{PREAMBLE}Wait.{NEXT}{CALL}{{"n": 1}}', ("Hm.", "Wait.", [("f", {"n": 1})])),
        (" to=functions.f2<|channel|>commentary json<|message|>{}", ("", "", [("f2", {})])),
        ("<|channel|>analysis to=functions.g<|constrain|>json<|message|>", ("", "", [("g", {})])),
        (
            "<|channel|>commentary to=functions.two words<|message|>{}",
            ("", "", [("two words", {})]),
        ),
        ("<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        (f"{ANALYSIS}Hm.{FINAL}Yes.", ("Hm.", "Yes.", [])),
        (f"{ANALYSIS}Yes.", ("Yes.", "Yes.", [])),
        (" to be or not", ("", " to be or not", [])),
        ("<|channel|>final Yes.", ("", "Yes.", [])),
        (CALL + '{"n": oops}', ("", CALL + '{"n": oops}', [])),
    ],
)
def test_replies(harmony, reply, expected):
    assert harmony.read(reply, tools=TOOLS) == expected


def test_a_reply_streams_and_a_cut_leaves_no_header(harmony):
    *early, last = harmony.pieces(f"{THOUGHT}{FINAL}Yes.")
    assert (joined(early).reasoning, joined(early).text, last.text) == ("Hm.", "Yes.", "")
    assert harmony.read(f"{THOUGHT}<|channel|>fin", is_cut=True) == ("Hm.", "", [])

    start = '{"text": "' + "x" * 50
    *early, last = harmony.pieces(CALL + start, is_cut=True)
    assert "".join(part.arguments for part in joined(early).call_fragments) == start
    assert (last.tool_calls, last.cut_call) == ((), CALL + start)


def test_no_recipient_when_calls_are_forbidden(harmony):
    _, parser = harmony.start(tools=TOOLS, tool_choice="none")
    opening = harmony.tokenizer.encode(" to", allow_control=False)[:1]
    for text, forbidden in (("", opening), (f"{ANALYSIS}Hm", []), (NEXT, opening)):
        for token in harmony.tokenizer.encode(text, allow_control=True):
            parser.push(token)
        assert [*parser.forbidden_ids()] == forbidden
    assert harmony.read(CALL + "{}", tools=TOOLS, tool_choice="none") == ("", "{}", [])


def test_continuing(harmony):
    thinking = continuing(reasoning_content="Hm")
    assert harmony.prompt(**thinking).endswith(f"Hi{NEXT}{ANALYSIS}Hm")
    assert harmony.read(f"m.{NEXT}{FINAL}Yes.", **thinking) == ("m.", "Yes.", [])
    assert harmony.allows(f'm.{NEXT}{FINAL}{{"n": 1}}', response_format=FORMAT, **thinking)

    answering = continuing(reasoning_content="Hm.", content='{"n"')
    assert harmony.prompt(**answering).endswith(f'Hi{NEXT}{THOUGHT}{FINAL}{{"n"')
    assert harmony.read(": 1}", **answering) == ("", ": 1}", [])
    assert harmony.allows(": 1}", response_format=FORMAT, **answering)
    assert not harmony.allows(": 3}", response_format=FORMAT, **answering)
    assert harmony.allows(
        f'{NEXT}{CALL}{{"n": 1}}', tools=TOOLS, tool_choice="required", **answering
    )


@pytest.mark.parametrize("think", ["off", "low"])
@pytest.mark.parametrize("seed", range(4))
def test_any_allowed_reply_meets_the_request(harmony, think, seed):
    answer = harmony.random_reply(seed, think=think, response_format=FORMAT)
    assert json.loads(answer.text) in ({"n": 1}, {"n": 2})
    reply = harmony.random_reply(seed, think=think, tools=TOOLS, tool_choice="required")
    (call,) = reply.tool_calls
    assert call.name in ("f", "f2", "two words")
    assert (reply.text, json.loads(call.arguments)) in (("", {"n": 1}), ("", {"n": 2}))


def test_a_strict_tool_leaves_the_rest_free(harmony):
    assert harmony.allows(f"{THOUGHT}{FINAL}Yes.", tools=TOOLS)
    assert harmony.allows(f'{THOUGHT}{PREAMBLE}Wait.{NEXT}{CALL}{{"n": 1}}', tools=TOOLS)
    assert not harmony.allows(f'{THOUGHT}{CALL}{{"n": 3}}', tools=TOOLS)
    assert not harmony.allows(f"{ANALYSIS}Hm.", tools=TOOLS)


def test_a_call_finds_a_later_answer_without_a_search_through_the_chat(tmp_path):
    template = """{%- set loop_messages = messages %}
    {%- for message in loop_messages %}{{ message.content }}
      {%- for call in message.tool_calls %}{{ call.function.name }}{% endfor %}
      {%- for future_message in loop_messages[loop.index:] %}
        {%- if message.tool_calls %}[{{ future_message.role }}]{% endif %}
      {%- endfor %}
    {%- endfor %}"""
    harmony = with_template(tmp_path, template, TOKENS, FACTS)
    result, answer = {"role": "tool", "content": "r"}, {"role": "assistant", "content": "a"}
    messages = [
        user("1"),
        calling("f", "{}"),
        result,
        answer,
        user("2"),
        calling("g", "{}"),
        result,
    ]
    prompt = spell(harmony.tokenizer, harmony.format.render(ChatRequest(messages)))
    assert prompt == "1f[assistant]ra2gr"
