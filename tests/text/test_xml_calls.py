"""The calls of Qwen3-Coder and Qwen3.5."""

import json

import pytest

from benchmarks.schemas import record
from colibri_py.errors import InputError
from colibri_py.text import ChatRequest
from colibri_py.text.replies.pieces import joined
from tests.text.chats import user
from tests.text.enforcing import XML_TOKENS, Family, tool, xml_call

TYPES = {
    "text": "string",
    "count": "integer",
    "flag": "boolean",
    "list": "array",
    "maybe": ["string", "null"],
    "mixed": ["string", "integer", "boolean", "object"],
    "a>b": "string",
}
SCHEMA = {**record(**{key: {"type": kind} for key, kind in TYPES.items()}), "required": []}
TOOLS = [tool("f", SCHEMA, strict=True)]
CALL = xml_call("f", {"text": "one", "count": 2})
PARSED = ("f", {"text": "one", "count": 2})
VALUES = [
    *[("text", text, text) for text in ("", "12", "True", '"é"', "\n\n  a\r\n\tb <c> \n")],
    ("text", "<parameter=count>\n</function>", "<parameter=count>\n</function>"),
    ("count", "12", 12),
    ("flag", "true", True),
    ("flag", "False", False),
    ("list", '["</parameter></function>", 1]', ["</parameter></function>", 1]),
    ("maybe", "null", None),
    ("maybe", "None", None),
    ("maybe", "None left", "None left"),
    ("mixed", "12", 12),
    ("mixed", "12 m", "12 m"),
    ("mixed", "True", True),
    ("mixed", '{"a": 1}', {"a": 1}),
    ("a>b", "1", "1"),
]


@pytest.fixture(scope="module")
def xml(tmp_path_factory):
    return Family("xml", tmp_path_factory.mktemp("xml"))


def pieces(family, reply, *, is_cut=False, **fields):
    request = ChatRequest([user("Hi")], TOOLS, **fields)
    parser = family.format.parser(request, family.format.render(request))
    pushed = [*map(parser.push, family.tokenizer.encode(reply, allow_control=True))]
    return [*pushed, parser.finish() if is_cut else parser.end_turn()]


def read(family, reply, **fields):
    whole = joined(pieces(family, reply, **fields))
    return whole.text, [(call.name, json.loads(call.arguments)) for call in whole.tool_calls]


@pytest.mark.parametrize(("key", "written", "value"), VALUES)
def test_a_value_has_its_schemas_type_and_is_allowed(xml, key, written, value):
    reply = xml_call("f", {key: written})
    (call,) = joined(pieces(xml, reply)).tool_calls
    assert call.arguments == json.dumps({key: value}, ensure_ascii=False)
    assert xml.allows(reply, tools=TOOLS)


@pytest.mark.parametrize("text", ["a\n</parameter>\nb", "a</parameter>", "a </tool_call> b"])
def test_a_closing_tag_inside_a_value_is_kept(xml, text):
    assert read(xml, xml_call("f", {"text": text})) == ("", [("f", {"text": text})])


def test_reasoning_text_and_several_calls(xml):
    reply = f"Hm.</think>\n\nSo:{CALL}\n{xml_call('g', {})}\n"
    assert read(xml, reply, think="high") == ("So:", [PARSED, ("g", {})])
    assert xml.allows(f"Hm.</think>\n\n{CALL}", tools=TOOLS, think="high", tool_choice="required")


def test_a_string_is_streamed_as_it_is_written(xml):
    parts = [part for piece in pieces(xml, CALL) for part in piece.call_fragments]
    assert [part.arguments for part in parts[:3]] == ['{"text": "o', "n", "e"]
    assert json.loads("".join(part.arguments for part in parts)) == PARSED[1]
    assert [part.is_last for part in parts] == [False] * (len(parts) - 1) + [True]


@pytest.mark.parametrize(
    "reply",
    [
        CALL.replace("\n", ""),
        CALL.replace("\n</parameter>", "</parameter>"),
        CALL.replace("2\n</parameter>", "2"),
        CALL.replace("</function>", ""),
        CALL.removeprefix("<tool_call>\n"),
        CALL.removesuffix("\n</function>\n</tool_call>"),
    ],
)
def test_a_call_that_lacks_only_layout_is_read(xml, reply):
    assert read(xml, reply) == ("", [PARSED])


@pytest.mark.parametrize(
    "reply",
    [
        "Write <function=name> for it.",
        "<tool_call> opens a call.",
        "<tool_call>\n<function=>\n</function>\n</tool_call>",
        "<tool_call>\n<function=f>\nwords\n</function>\n</tool_call>",
        "<tool_call>\n<function=f>\n<parameter=text>\nno end",
        xml_call("f", {"list": "[" + "1, " * 60 + "oops]"}),
    ],
)
def test_what_is_no_call_is_text(xml, reply):
    assert read(xml, reply) == (reply, [])


def test_a_call_that_is_cut_anywhere_comes_back_as_text(xml):
    for end in range(len("<tool_call>"), CALL.index("</function>") + len("</function>")):
        whole = joined(pieces(xml, CALL[:end], is_cut=True))
        assert (whole.text, whole.cut_call, whole.tool_calls) == (CALL[:end], CALL[:end], ())


def test_a_call_without_parameters_that_is_cut_in_its_closing_tag_is_cut(xml):
    reply = "<tool_call>\n<function=f>\n</func"
    assert joined(pieces(xml, reply, is_cut=True)).cut_call == reply


def test_a_call_with_no_tag_is_held_or_forbidden_like_any_other(xml):
    reply = "So:\n" + CALL.removeprefix("<tool_call>\n")
    assert xml.allows(reply, tools=TOOLS)
    assert not xml.allows(reply.replace("2", "x"), tools=TOOLS)
    assert read(xml, reply, tool_choice="none") == (reply, [])


def test_pythons_words_keep_to_the_schema(xml):
    tools = [tool("f", record(flag={"const": True}), strict=True)]
    assert xml.allows(xml_call("f", {"flag": True}), tools=tools)
    assert not xml.allows(xml_call("f", {"flag": False}), tools=tools)


def test_a_model_with_calls_in_json_does_not_read_these(tmp_path):
    assert read(Family("hermes", tmp_path), CALL) == (CALL, [])


def test_another_syntax_with_the_same_opening_is_refused(templated):
    _, chat_format = templated("{{ tools }}{{ messages }}<function=f>{}</function>", XML_TOKENS)
    with pytest.raises(InputError, match="cannot read this model's tool calls"):
        chat_format.render(ChatRequest([user("Hi")], TOOLS))
