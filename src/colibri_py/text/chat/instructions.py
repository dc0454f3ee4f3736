"""What a request demands, in plain words, for formats that have none of their own for it."""

from collections.abc import Iterator

from colibri_py.text.chat.conversation import Conversation
from colibri_py.text.json_text import to_json


def closing_instructions(chat: Conversation, *, has_tools: bool) -> Iterator[str]:
    """System messages for the end of the prompt, where they leave its start to be reused."""
    if chat.tool_choice == "required":
        tool = f"the tool {chat.required_tool}" if chat.required_tool else "a tool"
        yield f"You must call {tool} in your next message."
        return
    if chat.tool_choice == "none" and has_tools:
        yield "The tools cannot be called now. Answer in plain words."
    # The grammar keeps the shape, but only a model that has read the schema can fill it well.
    if (wanted := chat.response_format) and wanted.is_json:
        may_call = has_tools and chat.tool_choice == "auto"
        answer = "Unless you call a tool, answer" if may_call else "Answer"
        if wanted.schema is None:
            yield f"{answer} with a JSON object and nothing else."
        else:
            yield f"{answer} with JSON that fits this schema: {to_json(wanted.schema)}"
