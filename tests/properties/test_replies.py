"""The detokenizer and the reply parsers."""

import json

import jiter  # as the official clients parse fragments
from hypothesis import given
from hypothesis import strategies as st

from colibri_py.text.chat.xtml import XtmlWriter
from colibri_py.text.replies.pieces import Piece, PlainParser, joined
from colibri_py.text.replies.template_parser import TemplateParser
from colibri_py.text.replies.xtml_parser import XtmlParser
from colibri_py.text.tokenizers.base import decode
from tests.properties.seeded import seeded
from tests.support.marked_bytes import TEMPLATE_MARKS, XTML_MARKS, MarkedBytes, whole_reply

texts = st.text(max_size=8) | st.sampled_from(["<|sep|>", "</think>", "</tool_call>", '&quot;"'])
names = st.text("abc_", min_size=1, max_size=4)
scalars = st.none() | st.booleans() | st.integers() | texts
arguments = st.dictionaries(names, scalars | st.lists(scalars, max_size=2), max_size=3)
calls = st.lists(st.tuples(names, arguments), max_size=2)


class Regrouped(MarkedBytes):
    """Can join neighbouring bytes into longer tokens, as another vocabulary would."""

    def regroup(self, ids, generator):
        tokens = []
        for token in ids:
            if self.is_control(token):
                tokens.append(token)
            elif tokens and isinstance(tokens[-1], bytes) and generator.random() < 0.6:
                tokens[-1] += bytes([token])
            else:
                tokens.append(bytes([token]))
        return tokens

    def token_bytes(self, token):
        return token if isinstance(token, bytes) else super().token_bytes(token)


XTML, TAGS = Regrouped(XTML_MARKS), Regrouped(TEMPLATE_MARKS)


def soups(tokenizer, *words):
    """Replies of marks, words of the markup and any bytes, in any order."""
    spellings = [*tokenizer.control_ids, *words, "\n", "\N{EURO SIGN}"]
    parts = st.sampled_from([tokenizer.encode(word, allow_control=True) for word in spellings])
    lists = st.lists(parts | st.binary(max_size=3), max_size=25)
    return lists.map(lambda parts: [token for part in parts for token in part])


def parsed_calls(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


@seeded
@given(content=st.binary(), generator=st.randoms())
def test_any_bytes_in_any_tokens_decode_as_they_would_at_once(content, generator):
    tokenizer = Regrouped(())
    reply = whole_reply(PlainParser(tokenizer), tokenizer.regroup(content, generator))
    assert reply == Piece(text=content.decode(errors="replace"))


@seeded
@given(ids=soups(XTML, "think", "response", 'call tool="f"', "json"), generator=st.randoms())
def test_an_xtml_reply_does_not_depend_on_its_tokens(ids, generator):
    expected = whole_reply(XtmlParser(XTML, "think"), ids)
    assert whole_reply(XtmlParser(XTML, "think"), XTML.regroup(ids, generator)) == expected


@seeded
@given(ids=soups(TAGS, "f", '{"name": "f"}', "[", "12"), generator=st.randoms())
def test_a_tagged_reply_does_not_depend_on_its_tokens(ids, generator):
    expected = whole_reply(TemplateParser(TAGS, [], []), ids)
    assert whole_reply(TemplateParser(TAGS, [], []), TAGS.regroup(ids, generator)) == expected


@seeded
@given(reasoning=texts, text=texts, calls=calls)
def test_an_xtml_reply_is_read_as_it_was_written(reasoning, text, calls):
    writer = XtmlWriter(XTML)
    for channel, content in (("think", reasoning), ("response", text)):
        with writer.element(channel):
            writer.text(content)
    with writer.element("tools"):
        for name, values in calls:
            with writer.element("call", tool=name):
                for key, value in values.items():
                    is_text = isinstance(value, str)
                    with writer.element("argument", key=key, type="string" if is_text else "any"):
                        writer.text(value if is_text else json.dumps(value))
    reply = whole_reply(XtmlParser(XTML, "think"), writer.ids)
    assert (reply.reasoning, reply.text, parsed_calls(reply)) == (reasoning, text, calls)


@seeded
@given(reasoning=texts, text=texts, calls=calls)
def test_a_tagged_reply_is_read_as_it_was_written(reasoning, text, calls):
    marks = TAGS.control_ids
    ids = [marks["<think>"], *reasoning.encode(), marks["</think>"], *text.encode()]
    for name, values in calls:
        call = json.dumps({"name": name, "arguments": values})
        ids += [marks["<tool_call>"], *call.encode(), marks["</tool_call>"]]
    reply = whole_reply(TemplateParser(TAGS, [], []), ids)
    assert (reply.reasoning, reply.text) == (reasoning.lstrip("\n"), text.lstrip("\n"))
    assert parsed_calls(reply) == calls


@seeded
@given(
    ids=soups(TAGS, "f", '{"name": "f", "arguments": {"a": "' + "x" * 40, '"}', "}", "[", "1", ","),
    opening=st.sampled_from(["<tool_call>", "<tool_call>f<arg_key>a</arg_key><arg_value>"]),
)
def test_a_call_is_always_the_start_of_an_object_and_what_is_no_call_is_text(ids, opening):
    ids = [*TAGS.encode("So" + opening, allow_control=True), *ids]
    parser = TemplateParser(TAGS, [], [])
    reply = joined([*map(parser.push, ids), parser.end_turn()])
    written = {}
    for part in reply.call_fragments:
        written[part.index] = written.get(part.index, "") + part.arguments
        assert isinstance(jiter.from_json(written[part.index].encode(), partial_mode=True), dict)
    if not reply.tool_calls:
        assert reply.text == decode(TAGS, ids)
