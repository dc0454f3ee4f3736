"""Shorthand for the tests of chat formats."""

from colibri_py.text import Piece

WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


def user(content):
    return {"role": "user", "content": content}


def calling(name, arguments):
    call = {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def two_calls(**fields):
    """An assistant's message that calls `f` and `g`, and their results."""
    calls = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}}
        for name in "fg"
    ]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "fg"]
    return [{"role": "assistant", "content": None, "tool_calls": calls, **fields}, *results]


def conversation_full_of(text):
    """A request's fields, with `text` in every place that takes free text."""
    return {
        "messages": [
            {"role": "system", "content": text, "name": text},
            user([{"type": "text", "text": text[:4]}, {"type": "text", "text": text[4:]}]),
            calling(text, {text: text}) | {"content": text, "reasoning_content": text},
            {"role": "tool", "content": text, "tool_call_id": "c1"},
        ],
        "tools": [{"type": "function", "function": {"name": text, "parameters": {text: text}}}],
    }


def spell(tokenizer, ids):
    return b"".join(map(tokenizer.token_bytes, ids)).decode()


def controls(tokenizer, ids):
    return [spell(tokenizer, [token]) for token in ids if tokenizer.is_control(token)]


def parse(chat_format, request, ids):
    """The whole reply as one piece."""
    parser = chat_format.parser(request, chat_format.render(request))
    pieces = [*map(parser.push, ids), parser.finish()]
    return Piece(
        text="".join(piece.text for piece in pieces),
        reasoning="".join(piece.reasoning for piece in pieces),
        tool_calls=tuple(call for piece in pieces for call in piece.tool_calls),
    )
