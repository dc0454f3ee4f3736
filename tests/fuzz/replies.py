"""Fuzz targets for what a model writes. No reply is refused, and each can be sent as UTF-8."""

from colibri_py.text.json_text import parse_usable_object
from colibri_py.text.replies.pieces import joined
from colibri_py.text.replies.template_parser import TemplateParser
from colibri_py.text.replies.xtml_parser import XtmlParser
from tests.fuzz.target import Target
from tests.support.marked_bytes import TEMPLATE_MARKS, XTML_MARKS, MarkedBytes

PARAMETERS = {
    "properties": {"a": {"type": "string"}, "b": {"$ref": "#/$defs/B"}},
    "$defs": {"B": {"anyOf": [{"type": "integer"}, {"enum": ["x", None]}]}},
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]


def _seeds(tokenizer, *replies):
    return [bytes(tokenizer.encode(reply, allow_control=True)) for reply in replies]


def _checked_reply(parser, ids):
    reply = joined([*map(parser.push, ids), parser.end_turn() if len(ids) % 2 else parser.finish()])
    parts = reply.call_fragments
    assert [call.arguments for call in reply.tool_calls] == [
        "".join(part.arguments for part in parts if part.index == last.index)
        for last in parts
        if last.is_last
    ]
    (reply.text + reply.reasoning).encode()
    for call in reply.tool_calls:
        (call.name + call.arguments).encode()
    return reply


class XtmlReply(Target):
    refusals = ()
    tokenizer = MarkedBytes(XTML_MARKS)
    seeds = _seeds(
        tokenizer,
        "hm<|close|>think<|sep|><|open|>response<|sep|>yes<|close|>response<|sep|>",
        '<|open|>tools<|sep|><|open|>call tool="f" index="1"<|sep|>'
        '<|open|>argument key="a" type="array"<|sep|>[1.5, "\\u00e9"]<|close|>argument<|sep|>'
        "<|close|>call<|sep|><|close|>tools<|sep|>",
        '<|open|>call tool="f"<|sep|><|open|>json<|sep|>{}<|close|>json<|sep|><|close|>call<|sep|>',
    )

    def read(self, data):
        _checked_reply(XtmlParser(self.tokenizer, "think"), data)


class TemplateReply(Target):
    """Reasoning tags, and tool calls in JSON and in GLM's tags."""

    refusals = ()
    tokenizer = MarkedBytes(TEMPLATE_MARKS)
    seeds = _seeds(
        tokenizer,
        "<think>\nhm</think>\nyes",
        '<|tool_call|>[{"name": "f", "arguments": {"a": "\\ud83d\\ude00", "b": 1e99}}]',
        '<tool_call>{"name": "f", "arguments": "{\\"a\\": [null]}"}</tool_call>',
        "<tool_call>f<arg_key>a</arg_key><arg_value>12</arg_value>"
        '<arg_key>b</arg_key><arg_value>{"c": 1e99}</arg_value></tool_call>',
    )

    def read(self, data):
        for call in _checked_reply(TemplateParser(self.tokenizer, [], TOOLS), data).tool_calls:
            assert parse_usable_object(call.arguments) is not None
