"""Ever plainer ways to write one history, for a template that refuses or drops a part of it."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, takewhile

from colibri_py.text.chat.conversation import UNKNOWN_TOOL, Message

_GAP = "\n\n"


def shapes(messages: list[Message], *, keep_system: bool = False) -> Iterator[list[Message]]:
    """The history as it is, and then in shapes that ask less of a template. Each holds all text."""
    yield messages
    tidy = _alternating(messages)
    yield tidy
    yield [piece for message in tidy for piece in _text_before_calls(message)]
    if (single := one_call_at_a_time(tidy)) != tidy:
        yield single
        yield [piece for message in single for piece in _text_before_calls(message)]
    plain = _alternating(with_tools_as_text(messages))
    yield plain
    if not keep_system:
        yield _alternating([_as_user(m) if m.role == "system" else m for m in plain])
        yield [_merged([_as_user(message) for message in plain])]


def with_tools_as_text(messages: list[Message]) -> list[Message]:
    """Calls become part of the assistant's text, and results messages of the user's."""
    return [_as_user(m) if m.role == "tool" else _calls_as_text(m) for m in messages]


def one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Each call gets a message of its own, which its result follows."""
    split: list[Message] = []
    waiting: deque[Message] = deque()
    for message in messages:
        if message.role != "tool":
            split += waiting
            waiting = deque(Message("assistant", [], calls=[call]) for call in message.calls[1:])
            split.append(replace(message, calls=message.calls[:1]) if waiting else message)
            continue
        # A result that names a later call shows that the calls before it have none.
        is_awaited = any(later.calls[0].id == message.tool_call_id != "" for later in waiting)
        if waiting and split[-1].role == "tool":
            split.append(waiting.popleft())
        while is_awaited and waiting and split[-1].calls[0].id != message.tool_call_id:
            split.append(waiting.popleft())
        split.append(message)
    return [*split, *waiting]


def _alternating(messages: list[Message]) -> list[Message]:
    """At most one system message, then the user's, and no speaker twice in a row."""
    system = list(takewhile(lambda message: message.role == "system", messages))
    turns: list[Message] = []
    awaits_results = False
    for message in messages[len(system) :]:
        is_stray = message.role == "system" or (message.role == "tool" and not awaits_results)
        turns.append(_as_user(message) if is_stray else message)
        awaits_results = bool(message.calls) or turns[-1].role == "tool"
    if not turns or turns[0].role != "user":
        turns.insert(0, Message("user", []))

    merged: list[Message] = []
    for role, group in groupby([*system, *turns], key=lambda message: message.role):
        run = list(group)
        merged += run if role == "tool" else [_merged(run)]
    return merged


def _merged(run: list[Message]) -> Message:
    return replace(
        run[0],
        parts=[_GAP.join(filter(None, (message.text for message in run)))],
        reasoning=_GAP.join(filter(None, (message.reasoning for message in run))),
        calls=[call for message in run for call in message.calls],
    )


def _text_before_calls(message: Message) -> list[Message]:
    if not message.calls or not message.text:
        return [message]
    return [replace(message, calls=()), replace(message, parts=[], reasoning="")]


def _calls_as_text(message: Message) -> Message:
    if not message.calls:
        return message
    calls = [f"[Called {call.name} with {call.arguments}]" for call in message.calls]
    return replace(message, parts=["\n".join(filter(None, [message.text, *calls]))], calls=())


def _as_user(message: Message) -> Message:
    if message.role == "user":
        return message
    is_result = message.role == "tool"
    speaker = f"Result of {message.name or UNKNOWN_TOOL}" if is_result else message.role.title()
    return Message("user", [f"[{speaker}]\n", *message.parts])
