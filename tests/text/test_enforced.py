"""Whatever the masks allow must be valid, and what a model would rightly write must be allowed."""

import json
import re

import pytest

from benchmarks.schemas import SCHEMAS, WORD, as_format, between, formatted, is_valid, record
from colibri_py.errors import InputError
from colibri_py.text import ChatRequest, Piece
from tests.text.chats import parse, user
from tests.text.enforcing import FAMILIES, Family, tool

DIGIT = between("integer", 0, 9)
ARGUMENTS = {
    "$defs": {"Unit": {"enum": ["C", "1", 'a "b"']}, "Pair": record(unit={"$ref": "#/$defs/Unit"})},
    **record(
        text={"type": "string"},
        unit={"$ref": "#/$defs/Unit"},
        pair={"$ref": "#/$defs/Pair"},
        code={"type": "string", "pattern": r"^[A-Z]{2}\d$|^x$", "minLength": 2},
        part={"type": "string", "pattern": "a/b", "maxLength": 5},
        mixed={"anyOf": [{"type": "string", "pattern": "^[0-9]{2}x?$"}, DIGIT, {"type": "null"}]},
        level={"type": ["string", "null"], "enum": ["low", "high"]},
        flags={"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
        **{'a "key"': {"const": 3}},
    ),
}
FORMATS = record(
    **{
        name: formatted(name)
        for name in ("date", "time", "date-time", "duration", "email", "ipv4", "ipv6", "uuid")
    }
)
COUNTS = {"type": "object", "additionalProperties": DIGIT}
PARAMETERS = {"many": ARGUMENTS, "formats": FORMATS, "counts": COUNTS, "none": record()}
TOOLS = [tool(name, parameters, strict=True) for name, parameters in PARAMETERS.items()]
ADD = [tool("add", {**record(a=DIGIT, b=DIGIT, note=WORD), "required": ["a"]}, strict=True)]
NAME = as_format(record(name=WORD))


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    return {name: Family(name, tmp_path_factory.mktemp(name)) for name in FAMILIES}


@pytest.fixture(params=FAMILIES)
def family(families, request):
    return families[request.param]


@pytest.mark.parametrize("name", ["k3", "glm", "granite"])
def test_random_answers_fit_their_schemas(families, name):
    for seed, schema in enumerate(SCHEMAS.values()):
        reply = families[name].random_reply(seed, response_format=as_format(schema))
        assert is_valid(reply.text, schema), reply


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_named_tool_is_called_once_with_valid_arguments(family, name):
    for seed in range(4):
        reply = family.random_reply(seed, tools=TOOLS, tool_choice={"function": {"name": name}})
        assert ([call.name for call in reply.tool_calls], reply.text) == ([name], "")
        assert is_valid(reply.tool_calls[0].arguments, PARAMETERS[name]), reply


def test_required_calls_are_several_only_if_they_may_be(family):
    def counts(**fields):
        fields |= {"tools": ADD, "tool_choice": "required"}
        return {len(family.random_reply(seed, **fields).tool_calls) for seed in range(12)}

    assert counts(parallel_tool_calls=False) == {1}
    assert min(several := counts()) == 1 < max(several)


def test_with_a_format_and_tools_a_reply_is_one_or_the_other(family):
    def allows(text, *calls):
        reply = family.answering(text, calls)
        return family.allows(reply, tools=ADD, response_format=NAME, think="off")

    assert allows('{"name": "x"}')
    assert allows("", ("add", {"a": 1}))
    assert not any([allows(""), allows("x"), allows("x", ("add", {"a": 1}))])


@pytest.mark.parametrize("text", ["", "Let me see: 1 < 2.\n"])
def test_a_strict_tool_leaves_the_answer_free_and_holds_the_calls(family, text):
    def allows(*calls):
        return family.allows(family.answering(text, calls), tools=ADD, think="off")

    assert allows()
    assert allows(("add", {"a": 1}), ("add", {"a": 1, "b": 2, "note": "hi"}))
    for wrong in ({}, {"a": 10}, {"a": "x"}, {"a": 1, "c": 1}, {"a": 1, "note": "x" * 25}):
        assert not allows(("add", wrong))
    assert not allows(("sub", {"a": 1}))


@pytest.mark.parametrize("name", ["k3", "glm", "xml"])
def test_tagged_arguments_come_in_any_order(families, name):
    reply = families[name].answering("", [("add", {"note": "x", "b": 2, "a": 1})])
    assert families[name].allows(reply, tools=ADD, think="off")


@pytest.mark.parametrize("shape", ["<|tool_call|>[%s]", "[%s]", "%s"])
def test_granites_other_ways_to_call_are_held_too(families, shape):
    call = shape % '{"name": "add", "arguments": {"a": 1}}'
    assert families["granite"].allows(call, tools=ADD)
    assert not families["granite"].allows(call.replace("1", "11"), tools=ADD)
    assert families["granite"].allows(
        shape.removeprefix("<|tool_call|>") % '{"name": "Al"}', tools=ADD
    )


def test_an_answer_that_looks_like_a_call_stays_the_answer(families):
    call = {"name": "add", "arguments": {}}
    family, text = families["granite"], json.dumps(call)
    request = ChatRequest([user("Hi")], ADD, response_format=as_format({"const": call}))
    assert parse(family.format, request, family.tokenizer.encode_prompt(text)) == Piece(text)


def test_a_tool_that_is_not_strict_is_called_whatever_its_schema(family):
    tools = [
        tool("lax", record(a={"type": "array", "uniqueItems": True, "items": DIGIT})),
        tool("broken", {"properties": 3}),
        tool("odd", record(a={"type": "string", "pattern": "(?=a)"})),
    ]
    for each in tools:
        reply = family.answering("", [(each["function"]["name"], {})])
        fields = {"tools": [each], "tool_choice": "required", "think": "off"}
        assert family.allows(reply, **fields) == (each is tools[1])
    (call,) = family.random_reply(0, tools=tools, tool_choice=tools[0]).tool_calls
    assert isinstance(json.loads(call.arguments)["a"], list)


@pytest.mark.parametrize(
    ("name", "end"),
    [("glm", "</think>"), ("k3", "<|close|>think<|sep|><|open|>response<|sep|>")],
)
def test_reasoning_is_free_but_must_be_closed(families, name, end):
    family, thought = families[name], "Not JSON at all {{ \n\n\n"
    assert family.allows(thought + end + family.answering('{"name": "x"}'), response_format=NAME)
    assert not family.allows(thought + end + family.answering("x"), response_format=NAME)
    assert not family.allows(thought, response_format=NAME)


def test_whitespace_is_bounded_and_control_tokens_stay_out(families):
    def allows(text):
        return families["granite"].allows(text, response_format={"type": "json_object"})

    assert allows('{\n  "a": [\n    1\n  ]\n}')
    for gap in (" " * 100, "\n" * 100, "\n " * 100):
        assert not any(map(allows, [gap + "{}", "{" + gap + "}", "{}" + gap]))
    assert not allows('{"a": "<|tool_call|>"}')


@pytest.mark.parametrize(
    "wanted",
    [
        {"type": "regex", "pattern": r"(yes|no)/\d+"},
        {"type": "grammar", "grammar": 'root ::= word "/" [0-9]+\nword ::= "yes" | "no"'},
        {"type": "grammar", "grammar": 'start: ("yes" | "no") "/" NUMBER\nNUMBER: /[0-9]+/'},
    ],
)
def test_patterns_and_grammars(family, wanted):
    texts = {family.random_reply(seed, response_format=wanted).text for seed in range(4)}
    assert len(texts) > 1
    assert all(re.fullmatch("(yes|no)/[0-9]+", text) for text in texts)


def test_a_format_covers_the_message_that_is_continued(family):
    def fields(start):
        messages = [user("Hi"), {"role": "assistant", "content": start}]
        return {"messages": messages, "continue_final_message": True, "response_format": NAME}

    rest = family.random_reply(0, **fields('{"name": "A')).text
    assert json.loads('{"name": "A' + rest)["name"].startswith("A")
    with pytest.raises(InputError, match="does not start as response_format demands"):
        family.start(**fields("Sure"))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"not": {"type": "string"}}, "not"),
        ({"type": "string", "format": "colour"}, "format"),
        ({"type": "string", "pattern": "(?=a)"}, "look-ahead"),
        ({"$ref": "#/$defs/Missing"}, "Missing"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"anyOf": [{"$ref": f"#/$defs/{number}"} for number in range(600)]}, "levels deep"),
        ({"properties": {str(number): {} for number in range(1001)}}, "1,000 properties"),
        ({"pattern": "a?" * 2000}, "1,500 parts"),
        ({"enum": ["x" * 200_000]}, "200,000 characters"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_keyword(families, schema, cause):
    with pytest.raises(InputError, match=f"response_format cannot be enforced: .*{cause}"):
        families["granite"].start(response_format=as_format(schema))
    with pytest.raises(InputError, match=f"tool 'f' cannot be enforced: .*{cause}"):
        families["glm"].start(tools=[tool("f", record(a=schema), strict=True)])


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        ({"type": "regex", "pattern": "("}, "unclosed group"),
        ({"type": "grammar", "grammar": 'a ::= "a"\n' * 2000}, "1,500 rules"),
        ({"type": "regex"}, "pattern must be a string"),
        ({"type": "grammar", "grammar": "root ::= missing"}, "missing"),
        ({"type": "grammar", "grammar": "start: missing"}, "missing"),
    ],
)
def test_a_bad_pattern_or_grammar_is_refused(families, wanted, cause):
    with pytest.raises(InputError, match=cause):
        families["granite"].start(response_format=wanted)


def test_a_request_that_demands_nothing_has_no_constraint(family):
    assert family.start(tools=[tool("f", record())], response_format={"type": "text"})[0] is None
    assert family.start(tools=ADD, tool_choice="none")[0] is None


def test_a_model_may_open_its_own_reasoning(tmp_path):
    template = (
        "{% for m in messages %}{{ m.content }}{% endfor %}{% if not messages %}<think>{% endif %}"
    )
    family = Family("glm", tmp_path, template)
    answer = '{"name": "x"}'
    assert family.allows(answer, response_format=NAME)
    assert family.allows(f"<think>Hm, no JSON</think>\n\n{answer}", response_format=NAME)
    assert not family.allows(f"<think>{answer}", response_format=NAME)


def test_a_call_after_a_continued_message_needs_its_tag(families):
    granite, call = families["granite"], '[{"name": "add", "arguments": {"a": 1}}]'
    fields = {"tools": ADD, "tool_choice": "required"}
    assert granite.allows(call, **fields)
    messages = [user("Hi"), {"role": "assistant", "content": "Sure:"}]
    fields |= {"messages": messages, "continue_final_message": True}
    assert granite.allows(f"<tool_call>{call}", **fields)
    assert not granite.allows(call, **fields)


@pytest.mark.parametrize("large", [{"const": {"id": 2**53 + 1}}, {"enum": [1, -(2**60)]}])
def test_an_integer_that_would_be_rounded_is_refused(families, large):
    with pytest.raises(InputError, match=f"{next(iter(large))} holds an integer"):
        families["granite"].start(response_format=as_format(record(id=large)))
    harmless = record(const={"type": "integer", "default": 2**60}, id={"const": 2**53})
    families["granite"].start(response_format=as_format(harmless))


@pytest.mark.parametrize("beyond", [{"pattern": "^(?!x).*$"}, {"enum": [2**60]}])
def test_a_lax_tool_loses_only_the_keyword_that_cannot_be_enforced(family, beyond):
    parameters = record(pattern=DIGIT, b={"type": ["string", "integer"], **beyond})
    fields = {"tools": [tool("f", parameters)], "tool_choice": "required", "think": "off"}
    assert family.allows(family.answering("", [("f", {"pattern": 1, "b": "y"})]), **fields)
    assert not family.allows(family.answering("", [("f", {"pattern": 10, "b": "y"})]), **fields)
