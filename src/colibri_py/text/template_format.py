"""The chat format of a model that ships a Jinja template."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from colibri_py.checkpoint.files import is_present, read_file
from colibri_py.errors import CheckpointError, InputError
from colibri_py.text.chat import ChatRequest, Think
from colibri_py.text.control_marks import ControlMarks
from colibri_py.text.conversation import Conversation, Message, PastCall, read_conversation
from colibri_py.text.json_text import parse_object, to_json
from colibri_py.text.reply import ReplyParser
from colibri_py.text.template import Template
from colibri_py.text.template_parser import THINK, TOOL_CALL, TemplateParser, opens_reasoning
from colibri_py.text.tokenizer import Tokenizer
from colibri_py.text.tokenizer_config import TokenizerConfig
from colibri_py.text.tool_calls import ARGUMENT_TAGS

TEMPLATE_FILE = "chat_template.jinja"
_THINK_SWITCHES = {"enable_thinking", "thinking"}


class TemplateFormat:
    """The `ChatFormat` of a template. What the template cannot express is refused."""

    def __init__(
        self, source: str, path: Path, config: TokenizerConfig, tokenizer: Tokenizer, name: str = ""
    ) -> None:
        self._tokenizer = tokenizer
        self._marks = ControlMarks(tokenizer)
        self._template = Template(source, path, self._marks)
        self._name = name or f"the chat template in {path}"
        self._named_tokens = {
            key: self._marks.mark(spelling) for key, spelling in config.named_tokens.items()
        }
        self.stop_ids = tokenizer.stop_ids

    def render(self, request: ChatRequest) -> list[int]:
        conversation = read_conversation(request)
        self._refuse_constraints(conversation)
        tools = conversation.tools if conversation.tool_choice != "none" else []
        variables = {
            "messages": [self._describe(message) for message in conversation.messages],
            "tools": tools or None,
            "documents": None,
            "add_generation_prompt": True,
            **self._named_tokens,
            **self._think_variables(conversation.think),
        }
        rendered = self._template.render(variables)
        if tools and rendered == self._template.render(variables | {"tools": None}):
            raise InputError(f"{self._name} does not support tools")
        self._refuse_unknown_effort(conversation.think, variables, rendered)

        ids = self._marks.encode(rendered)
        if conversation.think == "off" and opens_reasoning(ids, self._tokenizer):
            raise InputError(f"{self._name} always thinks, so think cannot be 'off'")
        return ids

    def parser(self, request: ChatRequest, prompt_ids: Sequence[int]) -> ReplyParser:
        conversation = read_conversation(request)
        may_call = conversation.tool_choice != "none"
        return TemplateParser(self._tokenizer, prompt_ids, conversation.tools, may_call=may_call)

    def _refuse_constraints(self, conversation: Conversation) -> None:
        if conversation.tool_choice == "required":
            raise InputError(f"{self._name} does not support tool_choice 'required'")
        if conversation.response_type != "text":
            raise InputError(f"{self._name} does not support response_format")
        if any(message.tools for message in conversation.messages):
            raise InputError(f"{self._name} does not support tools inside a system message")

    def _refuse_unknown_effort(
        self, think: Think | None, variables: dict[str, Any], rendered: str
    ) -> None:
        """GLM's template takes an effort that it does not know for `max`, the opposite of `low`."""
        if think != "low" or "reasoning_effort" not in self._template.variables:
            return
        try:
            at_max = self._template.render(variables | {"reasoning_effort": "max"})
        except InputError:  # so it checks the effort, and has accepted this one
            return
        if rendered == at_max:
            raise InputError(f"{self._name} has no effort 'low': use 'off', 'high' or 'max'")

    def _think_variables(self, think: Think | None) -> dict[str, object]:
        if think is None:
            return {}
        switches = _THINK_SWITCHES & self._template.variables
        if think == "off":
            return dict.fromkeys(switches, False)
        if not switches and THINK not in self._template.source:
            raise InputError(f"{self._name} has no thinking mode, so think cannot be {think!r}")
        return {**dict.fromkeys(switches, True), "reasoning_effort": think}

    def _describe(self, message: Message) -> dict[str, Any]:
        """The message as templates expect it: content is a string, and no other field is empty."""
        content = "".join(message.parts)
        calls = [_describe_call(call) for call in message.calls]
        if ARGUMENT_TAGS[0] in self._template.source:
            for call in message.calls:
                if parse_object(call.arguments) is None:
                    raise InputError(
                        f"{self._name} needs the arguments of the call to {call.name!r} "
                        "to be a JSON object"
                    )
        if calls and "tool_calls" not in self._template.source:
            if TOOL_CALL not in self._tokenizer.control_ids:
                raise InputError(f"{self._name} does not support tool calls")
            # Granite's template shows only the content, so calls go there as the model wrote them.
            content += self._marks.mark(TOOL_CALL) + to_json([call["function"] for call in calls])

        optional = {
            "name": message.name,
            "reasoning_content": message.reasoning,
            "tool_calls": calls,
            "tool_call_id": message.tool_call_id,
        }
        given = {key: value for key, value in optional.items() if value}
        return {"role": message.role, "content": content, **given}


def _describe_call(call: PastCall) -> dict[str, Any]:
    parsed = parse_object(call.arguments)
    function = {"name": call.name, "arguments": call.arguments if parsed is None else parsed}
    return {"id": call.id, "type": "function", "function": function}


def load_template_format(
    folder: Path, config: TokenizerConfig, tokenizer: Tokenizer
) -> TemplateFormat | None:
    """Use `chat_template.jinja`, or else the config's template; None if there is neither."""
    path = folder / TEMPLATE_FILE
    if not is_present(path):
        source = _configured_template(config)
        return None if source is None else TemplateFormat(source, config.path, config, tokenizer)
    try:
        source = read_file(path).decode()
    except UnicodeDecodeError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None
    return TemplateFormat(source, path, config, tokenizer)


def _configured_template(config: TokenizerConfig) -> str | None:
    setting = config.settings.get("chat_template")
    if isinstance(setting, str | None):
        return setting or None
    for entry in setting if isinstance(setting, list) else []:
        match entry:
            case {"name": "default", "template": str(source)}:
                return source
    raise CheckpointError(
        f"{config.path}: chat_template must be a template, or a list with one named 'default'"
    )
