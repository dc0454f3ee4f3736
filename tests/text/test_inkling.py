"""Inkling's chat format: its prompts, its replies, and what can be enforced of them."""

import json
from types import SimpleNamespace

import pytest

from benchmarks.schemas import record
from colibri_py.errors import CheckpointError, InputError
from colibri_py.models.chat_facts import ChatFacts
from colibri_py.text import ChatRequest, load_chat_format, load_tokenizer
from colibri_py.text.enforce.enforcer import Enforcer
from colibri_py.text.replies.pieces import joined
from colibri_py.text.syntaxes.inkling import InklingFormat, tokens
from tests.text.chats import calling, controls, conversation_full_of, spell, user
from tests.text.enforcing import Family, tool
from tests.text.vocabularies import write_tokenizer_json_files

FACTS = ChatFacts("Inkling", syntax="inkling")
MODEL, TEXT, THINKING = "<|message_model|>", "<|content_text|>", "<|content_thinking|>"
CALL, END, END_TURN = tokens.CALL, "<|end_message|>", "<|content_model_end_sampling|>"
SCHEMA = record(size={"type": "integer", "minimum": 0, "maximum": 9}, path={"enum": ["a", "é"]})
TOOLS = [tool("write", SCHEMA, strict=True), tool("write_all", {"properties": {}})]
JSON = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
ARGUMENTS = {"path": "é", "size": 2}
LONG = {"content": 'line "one" é\n' * 5}


def said(text):
    return f"{TEXT}{text}{END}"


def thought(text):
    return f"{THINKING}{text}{END}"


def call(name, arguments):
    content = json.dumps({"name": name, "args": arguments}, ensure_ascii=False, separators=",:")
    return f"{name}{CALL}{content}{END}"


def turn(*messages):
    """As the model writes it, after the prompt's last token."""
    return MODEL.join(messages)


class Inkling(Family):
    def __init__(self, folder):
        self.name = "inkling"
        write_tokenizer_json_files(folder, added_tokens=[*tokens.NEEDED, tokens.TEXT_CALL])
        self.tokenizer = tokenizer = load_tokenizer(folder)
        self.format = load_chat_format(folder, FACTS, tokenizer)
        self.enforcer = Enforcer(tokenizer, tokenizer.vocab_size, self.format.stop_ids)
        self._weights = [
            25 if tokenizer.is_control(each) else 1 for each in range(tokenizer.vocab_size)
        ]

    def prompt(self, messages=None, **fields):
        request = ChatRequest(messages or [user("Hi")], **fields)
        ids = self.format.render(request)
        assert self.format.count(request) == len(ids)
        return spell(self.tokenizer, ids)

    def pieces(self, reply, *, is_cut=False, **fields):
        _, parser = self.start(**fields)
        pushed = [*map(parser.push, self.tokenizer.encode(reply, allow_control=True))]
        return [*pushed, parser.finish() if is_cut else parser.end_turn()]

    def read(self, reply, **fields):
        whole = joined(self.pieces(reply, **fields))
        return whole.reasoning, whole.text, calls_of(whole)


def calls_of(reply):
    return [(each.name, json.loads(each.arguments)) for each in reply.tool_calls]


def continuing(**message):
    return {
        "messages": [user("Hi"), {"role": "assistant", **message}],
        "continue_final_message": True,
    }


@pytest.fixture(scope="module")
def inkling(tmp_path_factory):
    return Inkling(tmp_path_factory.mktemp("inkling"))


HISTORY = [
    {"role": "system", "content": "Be brief."},
    user([{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]),
    calling("f", '{"z": 1, "a": "é"}') | {"reasoning_content": "Hm."},
    {"role": "tool", "tool_call_id": "c1", "content": "3"},
    {"role": "assistant", "content": "Three."},
    user("Why?"),
]


def test_a_history_with_tools(inkling):
    assert inkling.prompt(HISTORY, tools=[tool("f", {"type": "object"}, strict=True)]) == (
        "<|message_system|>tool_declare<|content_xml|>"
        f'[{{"description":"","name":"f","parameters":{{"type":"object"}},"type":"function"}}]{END}'
        f"<|message_system|>{said('Be brief.')}"
        f"<|message_system|>{said('Thinking effort level: 0.9')}"
        f"<|message_user|>{said('One.')}<|message_user|>{said('Two.')}"
        f"{MODEL}{thought('Hm.')}{MODEL}{call('f', {'a': 'é', 'z': 1})}{END_TURN}"
        f"<|message_tool|>f{said('3')}{MODEL}{said('Three.')}{END_TURN}"
        f"<|message_user|>{said('Why?')}{MODEL}"
    )


@pytest.mark.parametrize(
    ("think", "effort"), [(None, 0.9), ("off", 0), ("low", 0.2), ("max", 0.99)]
)
def test_prompts_are_the_ids_of_the_makers_renderer(think, effort):
    chat = pytest.importorskip("tml_renderers.chat")
    renderer = pytest.importorskip("tml_renderers.renderers").Inkling(effort)
    theirs = renderer.tokenizer
    vocabulary = SimpleNamespace(
        stop_ids=frozenset(),
        control_ids={each: theirs.encode_special(each[2:-2]) for each in tokens.NEEDED},
        encode=lambda text, allow_control: theirs.encode_ordinary(text),
        opening_space=lambda text, is_first: "",
    )
    chat_format = InklingFormat(vocabulary)
    assert chat_format.stop_ids == set(renderer.stop())
    late_system = [user(""), {"role": "assistant", "content": ""}, HISTORY[0], user(END)]
    for messages, tools in (HISTORY, TOOLS), (HISTORY[:1], None), (late_system, None):
        given = chat.OpenAIMessage.from_openai_chat_dicts(messages, tools=tools)
        spans, _ = renderer.render_for_completion(given)
        expected = [each for span in spans for each in span.span.tokens]
        ours = chat_format.render(ChatRequest(messages, tools, think))
        assert ours == [*expected, vocabulary.control_ids[MODEL]]


@pytest.mark.parametrize(
    ("think", "wish", "effort"),
    [
        *[("off", None, "0"), ("low", None, "0.2"), ("high", None, "0.9"), ("max", None, "0.99")],
        *[("high", "medium", "0.7"), (None, 0.45, "0.45"), (None, 0.0, "0"), ("off", 0.5, "0")],
    ],
)
def test_efforts(inkling, think, wish, effort):
    prompt = inkling.prompt(think=think, template_variables={"reasoning_effort": wish})
    assert said(f"Thinking effort level: {effort}") in prompt


def test_an_effort_out_of_range_is_refused(inkling):
    with pytest.raises(InputError, match="reasoning_effort must be from 0"):
        inkling.prompt(template_variables={"reasoning_effort": 2})


def test_a_vocabulary_without_the_tokens_is_refused(tmp_path):
    write_tokenizer_json_files(tmp_path)
    with pytest.raises(CheckpointError, match="Inkling chats need the token"):
        load_chat_format(tmp_path, FACTS, load_tokenizer(tmp_path))


def test_markers_in_a_request_stay_text(inkling):
    def structure(text):
        request = ChatRequest(**conversation_full_of(text))
        return controls(inkling.tokenizer, inkling.format.render(request))

    assert structure("".join(tokens.NEEDED)) == structure("plain words")


def test_markers_that_a_reply_spells_out_stay_text(inkling):
    _, parser = inkling.start()
    ids = inkling.tokenizer.encode(call("f", {}), allow_control=False)
    assert joined([*map(parser.push, ids), parser.end_turn()]).text == call("f", {})


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (turn(thought("Hm."), said("Yes.")), ("Hm.", "Yes.", [])),
        (f"{THINKING}Hm.{TEXT}Yes.", ("Hm.", "Yes.", [])),
        (f"{THINKING}Yes.", ("Yes.", "Yes.", [])),
        ("No header at all.", ("", "No header at all.", [])),
        (f"Word{END}", ("", "Word", [])),
        (
            turn(thought("Hm."), said("So"), call("f", LONG), call("g", {})),
            ("Hm.", "So", [("f", LONG), ("g", {})]),
        ),
        (f'{CALL}{{"name": "f", "args": {{"a": 1}} }} ', ("", "", [("f", {"a": 1})])),
        (f'f{CALL}{{"args":{{"a":1}},"name":"f"}}{END}', ("", "", [("f", {"a": 1})])),
        (f'f{CALL}{{"name":"f","args":{{"a":1}}{END}', ("", "", [("f", {"a": 1})])),
        (f'f{CALL}{{"name":"f"}}{END}', ("", "", [("f", {})])),
        (f"f{tokens.TEXT_CALL}ls{END}", ("", "f\nls", [])),
    ],
)
def test_replies(inkling, reply, expected):
    assert inkling.read(reply) == expected


def test_a_declared_name_may_hold_anything(inkling):
    assert inkling.read(call("é b", {}), tools=[tool("é b", {})]) == ("", "", [("é b", {})])


@pytest.mark.parametrize(
    "content",
    ['{"name":"f","args":[1]}', '{"name":"f","path":"a"}', '{"name":"f","args":{"a":"no end', "x"],
)
def test_a_broken_call_is_text_and_the_next_is_read(inkling, content):
    reply = turn(f"f{CALL}{content}{END}", call("g", {}))
    assert inkling.read(reply) == ("", f"f\n{content}", [("g", {})])


def test_a_call_that_is_cut_comes_back_as_text(inkling):
    reply = call("f", LONG).removesuffix(END)
    for end in range(len(f"f{CALL}"), len(reply), 7):
        whole, text = joined(inkling.pieces(reply[:end], is_cut=True)), reply[:end]
        assert (whole.text, whole.tool_calls) == (text.replace(CALL, "\n"), ())
        assert whole.cut_call == whole.text


def test_everything_is_given_out_as_it_is_written(inkling):
    *pieces, last = inkling.pieces(turn(thought("ab"), said("cd"), call("f", LONG)))
    assert [piece.reasoning for piece in pieces if piece.reasoning] == ["a", "b"]
    assert [piece.text for piece in pieces if piece.text] == ["c", "d"]
    parts = [part.arguments for piece in pieces for part in piece.call_fragments]
    assert len(parts) > 30 and json.loads("".join(parts)) == LONG
    assert not (last.text or last.call_fragments)


def test_calls_can_be_forbidden(inkling):
    fields = {"tools": TOOLS, "tool_choice": "none"}
    assert "cannot be called now" in inkling.prompt(**fields)
    assert inkling.tokenizer.control_ids[CALL] in inkling.start(**fields)[1].forbidden_ids()
    assert not inkling.start(tools=TOOLS)[1].forbidden_ids()
    assert inkling.read(call("write", {}), **fields)[2] == []


def test_a_turn_is_continued_in_its_reasoning_or_its_answer(inkling):
    thinking = continuing(reasoning_content="Hm")
    assert inkling.prompt(**thinking).endswith(f"{MODEL}{THINKING}Hm")
    assert inkling.read(turn(f"m.{END}", said("So")), **thinking) == ("m.", "So", [])
    assert inkling.allows(turn(f"m.{END}", said("7")), response_format=DIGITS, **thinking)

    answering = continuing(reasoning_content="Hm", content="1")
    assert inkling.prompt(**answering).endswith(f"{MODEL}{thought('Hm')}{MODEL}{TEXT}1")
    assert inkling.read(f"2{END}", **answering) == ("", "2", [])
    assert inkling.allows(f"2{END}", response_format=DIGITS, **answering)
    assert not inkling.allows(f"23{END}", response_format=DIGITS, **answering)
    reply = turn(END, call("write_all", {}))
    assert inkling.allows(reply, tools=TOOLS, tool_choice="required", **answering)


DIGITS = {"type": "regex", "pattern": r"\d\d?"}
WRITE, ALL = call("write", ARGUMENTS), call("write_all", {})
NAMED = {"tool_choice": {"type": "function", "function": {"name": "write"}}}


@pytest.mark.parametrize(
    ("fields", "allowed", "refused"),
    [
        ({}, turn(thought("Hm."), said("So"), WRITE, ALL), call("write", {"path": "b"})),
        ({}, said("So"), call("other", {})),
        ({"tool_choice": "required"}, turn(thought("Hm."), ALL, WRITE), said("So")),
        ({"tool_choice": "required", "think": "off"}, ALL, turn(thought("Hm."), ALL)),
        ({"parallel_tool_calls": False}, ALL, turn(ALL, ALL)),
        (NAMED, WRITE, ALL),
        ({"response_format": DIGITS}, WRITE, said("So")),
        ({"response_format": DIGITS, "tool_choice": "none"}, said("12"), WRITE),
        ({"response_format": DIGITS}, said("12"), thought("Hm.")),
    ],
)
def test_what_is_enforced(inkling, fields, allowed, refused):
    assert inkling.allows(allowed, tools=TOOLS, **fields)
    assert not inkling.allows(refused, tools=TOOLS, **fields)


@pytest.mark.parametrize("seed", range(4))
def test_a_model_that_writes_at_random_meets_the_demands(inkling, seed):
    answer = json.loads(inkling.random_reply(seed, response_format=JSON).text)
    reply = inkling.random_reply(seed, tools=TOOLS, **NAMED)
    ((name, arguments),) = calls_of(reply)
    assert (name, reply.text) == ("write", "")
    for value in answer, arguments:
        assert value["path"] in ("a", "é") and value["size"] in range(10)
