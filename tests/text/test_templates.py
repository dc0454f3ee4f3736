import pytest
from tokenizers import AddedToken

from colibri_py.errors import CheckpointError, InputError
from colibri_py.models.families import family_named
from colibri_py.text import ChatRequest, Piece, ToolCall, load_chat_format
from tests.text.chats import WEATHER, calling, controls, conversation_full_of, parse, spell, user

HELLO = ChatRequest([user("Hi")])
THINK_TOKENS = ["<think>", "</think>"]
SWITCHABLE = "<think>\n{% if enable_thinking is false %}</think>{% endif %}"


def test_harmless_text_is_encoded_as_one_string(templated):
    tokenizer, chat_format = templated()
    ids = chat_format.render(ChatRequest([user([{"text": "t"}, {"text": "he <é>"}])]))
    assert ids == tokenizer.encode_prompt(
        "<|start_of_role|>user<|end_of_role|>the <é><|end_of_text|>\n"
        "<|start_of_role|>assistant<|end_of_role|>"
    )
    assert chat_format.stop_ids == {0}


def test_a_token_that_strips_spaces_still_does(templated):
    tokenizer, chat_format = templated("<x>  a", [AddedToken("<x>", rstrip=True)])
    assert spell(tokenizer, chat_format.render(HELLO)) == "<x>a"


@pytest.mark.parametrize("spelling", ["<|end_of_text|>", "<|tool_call|>"])
def test_a_request_cannot_add_control_tokens(templated, spelling):
    tokenizer, chat_format = templated()
    harmless = chat_format.render(ChatRequest(**conversation_full_of("harmless")))
    spelled = chat_format.render(ChatRequest(**conversation_full_of(spelling)))
    assert controls(tokenizer, spelled) == controls(tokenizer, harmless)
    assert spell(tokenizer, spelled) == spell(tokenizer, harmless).replace("harmless", spelling)


@pytest.mark.parametrize(
    ("template", "contents"),
    [
        ("{% for m in messages %}{{ m.content | trim }}{% endfor %}", ["<|tool ", " _call|>"]),
        ("{{ '<|' + messages[0].content + '|>' }}", ["tool_call"]),
        ("{{ messages[0].content | replace('/', '') }}", ["<|tool/_call|>"]),
    ],
)
def test_a_spelling_assembled_by_the_template_stays_text(templated, template, contents):
    tokenizer, chat_format = templated(template + "{{ eos_token }}")
    ids = chat_format.render(ChatRequest([user(content) for content in contents]))
    assert spell(tokenizer, ids) == "<|tool_call|><|end_of_text|>"
    assert controls(tokenizer, ids) == ["<|end_of_text|>"]


@pytest.mark.parametrize("header", ["{{ '<|' + m['role'] + '|>' }}", "<|{{ m.role }}|>"])
def test_a_template_can_build_a_token_from_the_role(templated, header):
    template = "{% for m in messages %}" + header + "{{ m.content }}{% endfor %}"
    tokenizer, chat_format = templated(template, ["<|user|>"])
    ids = chat_format.render(ChatRequest([user("<|user|>")]))
    assert (spell(tokenizer, ids), controls(tokenizer, ids)) == ("<|user|>" * 2, ["<|user|>"])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ strftime_now('%Y') | int > 2000 }}", "True"),
        ("{% for i in range(3) %}{{ i }}{% break %}{% endfor %}", "0"),
        ("{% generation %}a{% endgeneration %}", "a"),
    ],
)
def test_the_helpers_of_real_templates(templated, template, expected):
    tokenizer, chat_format = templated(template)
    assert spell(tokenizer, chat_format.render(HELLO)) == expected


@pytest.mark.parametrize(
    ("template", "error", "cause"),
    [
        ("{{ raise_exception('no <|tool_call|>') }}", InputError, r"no <\|tool_call\|>"),
        ("{% if %}", CheckpointError, "not valid"),
        ("{{ messages.append(1) }}", CheckpointError, "unsafe"),
        ("{{ messages.__class__.__name__ }}", CheckpointError, "unsafe"),
        (7, CheckpointError, "must be a template"),
    ],
)
def test_a_failing_template_is_named(templated, template, error, cause):
    with pytest.raises(error, match=rf"tokenizer_config\.json.*{cause}"):
        templated(template)[1].render(HELLO)


def test_where_the_template_comes_from(templated, tmp_path):
    assert templated(None)[1] is None
    tokenizer, chat_format = templated([{"name": "default", "template": "listed"}])
    assert spell(tokenizer, chat_format.render(HELLO)) == "listed"
    (tmp_path / "chat_template.jinja").write_text("file")
    chat_format = load_chat_format(tmp_path, family_named("granitemoe").chat, tokenizer)
    assert spell(tokenizer, chat_format.render(HELLO)) == "file"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"think": "low"}, "no thinking mode"),
        ({"tools": [WEATHER]}, "does not support tools"),
        ({"tool_choice": "required"}, "there are no tools"),
    ],
)
def test_what_a_template_cannot_express_is_refused(templated, fields, cause):
    _, chat_format = templated("{{ messages[0].content }}")
    with pytest.raises(InputError, match=cause):
        chat_format.render(ChatRequest(HELLO.messages, **fields))


def test_settings_that_ask_for_nothing_are_accepted(templated):
    _, chat_format = templated("{{ messages[0].content }}")
    request = ChatRequest(HELLO.messages, [WEATHER], "off", "none", {"type": "text"})
    assert chat_format.render(request) == chat_format.render(HELLO)


@pytest.mark.parametrize(
    ("template", "think", "reply", "expected"),
    [
        (SWITCHABLE, "high", "Hm</think>\n\nYes\n", Piece("Yes\n", "Hm")),
        (SWITCHABLE, None, "cut o", Piece(reasoning="cut o")),
        (SWITCHABLE, "off", "Yes", Piece("Yes")),
        ("Go", None, "<think>\nHm</think>Yes", Piece("Yes", "Hm")),
    ],
)
def test_reasoning_is_set_apart(templated, template, think, reply, expected):
    tokenizer, chat_format = templated(template, THINK_TOKENS)
    request = ChatRequest(HELLO.messages, think=think)
    assert parse(chat_format, request, tokenizer.encode_prompt(reply)) == expected


@pytest.mark.parametrize(
    ("written", "calls", "rest"),
    [
        (
            '[{"name":"f", "arguments": {"a": "é"}}, {"name":"g"}]',
            {"f": '{"a": "é"}', "g": "{}"},
            "",
        ),
        (' {"name": "f", "arguments": "{}"}', {"f": "{}"}, ""),
        ('[{"name": "f"}, {"name": "g", "argu', {"f": "{}"}, '{"name": "g", "argu'),
        ('[{"name": "f", "argu', {}, None),
        ('[3, {"name": "\\ud800"}, {"name": "f", "arguments": [1]}]', {}, None),
    ],
)
def test_tool_calls_are_read_or_else_kept_as_text(templated, written, calls, rest):
    tokenizer, chat_format = templated()
    reply = parse(chat_format, HELLO, tokenizer.encode_prompt("So<|tool_call|>" + written))
    assert reply.tool_calls == tuple(ToolCall(*call) for call in calls.items())
    assert reply.text == "So" + (rest if calls else "<|tool_call|>" + written)


def test_an_earlier_call_is_replayed_as_the_model_wrote_it(templated):
    tokenizer, chat_format = templated("{{ messages[0].content }}")
    ids = chat_format.render(ChatRequest([calling("f", '{"a":1}')]))
    assert ids == tokenizer.encode_prompt('<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]')


def test_a_template_that_shows_calls_gets_their_arguments_as_an_object(templated):
    call = "{{ call.function.name }}{{ call.function.arguments.a }}"
    tokenizer, chat_format = templated(
        "{% for call in messages[0].tool_calls %}" + call + "{% endfor %}"
    )
    assert spell(tokenizer, chat_format.render(ChatRequest([calling("f", '{"a":1}')]))) == "f1"
