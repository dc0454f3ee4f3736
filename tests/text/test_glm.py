import json

import pytest

from colibri_py.errors import InputError
from colibri_py.models.families import family_named
from colibri_py.text import ChatRequest, Piece, ToolCall, load_chat_format, load_tokenizer
from colibri_py.text.replies.pieces import joined
from tests.text.chats import WEATHER, calling, controls, conversation_full_of, parse, spell, user
from tests.text.vocabularies import write_tokenizer_json_files

STOPS = ["<|endoftext|>", "<|user|>", "<|observation|>"]
PAIRS = ["think", "tool_call", "tool_response", "arg_key", "arg_value"]
TOKENS = [*STOPS, "[gMASK]", "<sop>", "<|system|>", "<|assistant|>"]
TOKENS += [f"<{slash}{name}>" for name in PAIRS for slash in ("", "/")]
TEMPLATE = """\
[gMASK]<sop>
{%- set on = enable_thinking is not defined or enable_thinking %}
{%- set effort = 'high' if reasoning_effort is defined and reasoning_effort == 'high' else 'max' %}
{%- if on %}<|system|>Reasoning Effort: {{ effort | capitalize }}{% endif %}
{%- if tools %}<|system|><tools>{{ tools | tojson(ensure_ascii=False) }}</tools>{% endif %}
{%- set ns = namespace(last_user=-1) %}
{%- for m in messages %}
  {%- if m.role == 'user' %}{% set ns.last_user = loop.index0 %}{% endif %}
{%- endfor %}
{%- for m in messages %}
  {%- if m.role == 'assistant' %}<|assistant|><think>
    {{- m.reasoning_content if loop.index0 > ns.last_user }}</think>{{ m.content.strip() }}
    {%- for call in m.tool_calls %}<tool_call>{{ call.function.name }}
      {%- for k, v in call.function.arguments.items() %}<arg_key>{{ k }}</arg_key><arg_value>
        {{- v if v is string else v | tojson }}</arg_value>
      {%- endfor %}</tool_call>
    {%- endfor %}
  {%- elif m.role == 'tool' %}
    {%- if loop.previtem.role != 'tool' %}<|observation|>{% endif -%}
    <tool_response>{{ m.content }}</tool_response>
  {%- else %}<|{{ m.role }}|>{{ m.content }}
  {%- endif %}
{%- endfor %}<|assistant|><think>{% if not on %}</think>{% endif %}"""
HELLO = [user("Hi")]
RESULT = {"role": "tool", "content": "sunny"}
either_template = pytest.mark.parametrize("template", [TEMPLATE, None], ids=["own", "built-in"])


@pytest.fixture
def glm(tmp_path):
    def make(template=TEMPLATE):
        write_tokenizer_json_files(tmp_path, None, TOKENS)
        (tmp_path / "tokenizer_config.json").unlink()
        if template:
            (tmp_path / "chat_template.jinja").write_text(template)
        tokenizer = load_tokenizer(tmp_path)
        return tokenizer, load_chat_format(tmp_path, family_named("glm_moe_dsa").chat, tokenizer)

    return make


def argument(key, value):
    return f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"


@either_template
@pytest.mark.parametrize(
    ("think", "effort"),
    [(None, "Max"), ("max", "Max"), ("high", "High"), ("low", "High"), ("off", None)],
)
def test_the_prompt(glm, template, think, effort):
    tokenizer, chat_format = glm(template)
    reply = {"role": "assistant", "content": " Yes\n", "reasoning_content": "Hm"}
    messages = [{"role": "system", "content": "S"}, user("A"), reply, user("B"), reply]
    assert chat_format.render(ChatRequest(messages, think=think)) == tokenizer.encode_prompt(
        "[gMASK]<sop>"
        + (f"<|system|>Reasoning Effort: {effort}" if effort else "")
        + "<|system|>S<|user|>A<|assistant|><think></think>Yes"
        + "<|user|>B<|assistant|><think>Hm</think>Yes<|assistant|><think>"
        + ("" if effort else "</think>")
    )
    assert chat_format.stop_ids == {tokenizer.control_ids[stop] for stop in STOPS}


def test_tools_without_a_template_name_the_file(glm):
    with pytest.raises(InputError, match=r"chat_template\.jinja from zai-org/GLM-5\.2"):
        glm(None)[1].render(ChatRequest(HELLO, [WEATHER]))


def test_a_request_cannot_add_control_tokens(glm):
    tokenizer, chat_format = glm()
    harmless = chat_format.render(ChatRequest(**conversation_full_of("harmless")))
    spelled = chat_format.render(ChatRequest(**conversation_full_of("".join(TOKENS))))
    assert controls(tokenizer, spelled) == controls(tokenizer, harmless)


def test_calls_and_results_are_replayed(glm):
    tokenizer, chat_format = glm()
    ids = chat_format.render(ChatRequest([calling("f", '{"a":"é","b":[1]}'), RESULT, RESULT]))
    call = f"<tool_call>f{argument('a', 'é')}{argument('b', '[1]')}</tool_call>"
    results = "<tool_response>sunny</tool_response>" * 2
    assert f"{call}<|observation|>{results}" in spell(tokenizer, ids)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '"é"', '"é"'),
        ({"type": "string"}, "\n <think><arg_key>\n", "\n <think><arg_key>\n"),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "7", "7"),
        ({"$ref": "#/properties/a"}, "7", 7),
        ({"type": {}, "anyOf": 3}, '{"b": [false]}', {"b": [False]}),
    ],
)
def test_the_schema_tells_strings_from_json(glm, schema, written, value):
    tokenizer, chat_format = glm()
    parameters = {"properties": {"a": schema}, "$defs": {"Code": {"type": "string"}}}
    request = ChatRequest(HELLO, [{"function": {"name": "f", "parameters": parameters}}], "off")
    ids = tokenizer.encode_prompt(f"<tool_call>f{argument('a', written)}</tool_call>")
    (call,) = parse(chat_format, request, ids).tool_calls
    assert json.loads(call.arguments) == {"a": value}


def test_each_call_arrives_with_its_closing_tag(glm):
    tokenizer, chat_format = glm()
    request = ChatRequest(HELLO)
    parser = chat_format.parser(request, chat_format.render(request))
    opening = tokenizer.encode_prompt("R</think>T")
    assert [*map(parser.push, opening)] == [Piece(reasoning="R"), Piece(), Piece("T")]
    for written, call in [
        ("f", ToolCall("f", "{}")),
        (f"g\n{argument('a', 1)}\n{argument('b', '')}\n", ToolCall("g", '{"a": 1, "b": ""}')),
        ('\n{"name": "h", "arguments": {"a": 1}}\n', ToolCall("h", '{"a": 1}')),
    ]:
        ids = tokenizer.encode_prompt(f"<tool_call>{written}</tool_call>\n")
        reply = joined([*map(parser.push, ids)])
        assert (reply.text, reply.tool_calls) == ("", (call,))


@pytest.mark.parametrize(
    "written",
    [
        "<tool_call>f<arg_key>a</arg_key><arg_value>cut o",
        "<tool_call>f<arg_key>a</arg_key></tool_call>",
        f"<tool_call>f{argument('a', 1)}stray</tool_call>",
        "<tool_call></tool_call>",
        '<tool_call>{"name":</tool_call>',
        "</tool_call>",
    ],
)
def test_a_broken_call_is_kept_as_text(glm, written):
    tokenizer, chat_format = glm()
    ids = tokenizer.encode_prompt(written)
    assert parse(chat_format, ChatRequest(HELLO, think="off"), ids) == Piece(written)


def test_a_call_that_is_only_thought_of_or_spelled_is_not_made(glm):
    tokenizer, chat_format = glm()
    call = "<tool_call>f</tool_call>"
    ids = tokenizer.encode_prompt(call + "</think>") + tokenizer.encode(call, allow_control=False)
    assert parse(chat_format, ChatRequest(HELLO), ids) == Piece(call, call)
