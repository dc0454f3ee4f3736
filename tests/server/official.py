"""Asking a server through the official clients, with the replies of both in one shape."""

import json
from dataclasses import dataclass

import anthropic
import openai

_REASONS = {"end_turn": "stop", "max_tokens": "length", "tool_use": "tool_calls"}


@dataclass
class Turn:
    text: str
    reasoning: str
    calls: list  # of (name, arguments)
    finish_reason: str
    message: object  # as the client has it
    fragments: list  # of arguments, if they were streamed


class OpenAi:
    def __init__(self, server, streamed):
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
        self.streamed = streamed
        self._completions = client.chat.completions

    def ask(self, messages, tools, *, thinks=False, single=False, forbid=False, **request):
        request |= {"model": "any", "messages": messages, "tools": tools}
        request |= {"parallel_tool_calls": not single, "tool_choice": "none" if forbid else "auto"}
        request["reasoning_effort"] = "high" if thinks else "none"
        fragments = []
        if self.streamed:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in self._completions.create(stream=True, **request):
                state.handle_chunk(chunk)
                calls = chunk.choices[0].delta.tool_calls or []
                fragments += [call.function.arguments for call in calls]
            choice = state.current_completion_snapshot.choices[0]
        else:
            choice = self._completions.create(**request).choices[0]
        message = choice.message
        functions = [call.function for call in message.tool_calls or []]
        calls = [(function.name, _parsed(function.arguments)) for function in functions]
        reasoning = getattr(message, "reasoning_content", "")
        text = message.content or ""
        return Turn(text, reasoning, calls, choice.finish_reason, message, fragments)

    def follow_up(self, turn, result):
        answer = {"role": "tool", "tool_call_id": turn.message.tool_calls[0].id, "content": result}
        return [turn.message.model_dump(), answer]


class Anthropic:
    def __init__(self, server, streamed):
        client = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
        self.streamed = streamed
        self._messages = client.messages

    def ask(
        self, messages, tools, *, thinks=False, single=False, forbid=False, max_tokens=2000, **extra
    ):
        functions = [dict(tool["function"]) for tool in tools]
        choice = {"type": "auto", "disable_parallel_tool_use": single}
        request = {
            "model": "any",
            "messages": messages,
            "tools": [{"input_schema": f.pop("parameters"), **f} for f in functions],
            "tool_choice": {"type": "none"} if forbid else choice,
            "thinking": {"type": "adaptive" if thinks else "disabled"},
            "max_tokens": max_tokens,
            "extra_body": extra,
        }
        fragments = []
        if self.streamed:
            with self._messages.stream(**request) as stream:
                fragments = [event.partial_json for event in stream if event.type == "input_json"]
                message = stream.get_final_message()
        else:
            message = self._messages.create(**request)
        blocks = message.content
        text = "".join(block.text for block in blocks if block.type == "text")
        reasoning = "".join(block.thinking for block in blocks if block.type == "thinking")
        calls = [(block.name, block.input) for block in blocks if block.type == "tool_use"]
        return Turn(text, reasoning, calls, _REASONS[message.stop_reason], message, fragments)

    def follow_up(self, turn, result):
        blocks = turn.message.content
        answer = {"type": "tool_result", "tool_use_id": blocks[-1].id, "content": result}
        return [{"role": "assistant", "content": blocks}, {"role": "user", "content": [answer]}]


CLIENTS = {
    f"{api.__name__}-{'streamed' if streamed else 'whole'}": (api, streamed)
    for api in (OpenAi, Anthropic)
    for streamed in (False, True)
}


def _parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments
