"""A message's content as text, whichever API its parts come from.

A client sends its whole history with each request, so refusing one part of it would end the
conversation. What text cannot show is replaced by a note, which tells the model that it is missing.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from colibri_py.errors import InputError
from colibri_py.text.json_text import described

Part = Mapping[str, Any]

_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image"), "An image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "A recording"),
    **dict.fromkeys(("video", "video_url", "input_video"), "A video"),
    **dict.fromkeys(("document", "file", "input_file"), "A file"),
}
_TEXT_TYPES = ("text", "input_text", "output_text")
# Of no use to a model, or different from one request to the next.
_UNSHOWN_KEYS = {"cache_control", "signature", "blob", "id", "tool_use_id"}

# Claude Code opens its system prompt with this, and changes its values in each request. A proxy
# may have joined the next text to it, so the usual `key=value;` form ends with its last pair.
_BILLING_LINE = re.compile(
    r"\s*x-anthropic-billing-header:(?:(?: *\w+=[^;\s]*(?:;|\r?$))+ *|.*)[\r\n]*",
    re.IGNORECASE | re.MULTILINE,
)
_OPENING_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\n*", re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")


class Thought(NamedTuple):
    """Reasoning that stands among the texts of a reply."""

    text: str


def part_text(part: Part) -> str:
    kind = part.get("type", "text")
    if kind in _TEXT_TYPES:
        if not isinstance(text := part.get("text"), str):
            raise InputError("the text of a part must be a string")
        return text
    if not isinstance(kind, str):
        raise InputError(f"the type of a part must be a string, got {described(kind)}")
    if _is_media(part):
        return f"[{_MEDIA[kind]} was left out here: this model reads only text.]"
    match part:
        case {"type": "refusal", "refusal": str(refusal)}:
            return refusal
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"[The tool {name} is available.]"
        case {"type": "document", "source": {"data": body} | {"content": body}}:
            return _titled(part, ("title", "context"), body)
        case {"type": "search_result", "content": body}:
            return _titled(part, ("title", "source"), body)
    return data_text(_readable(part))


def data_text(value: object) -> str:
    """Data where text was expected, as from a tool that returns a number or an object."""
    try:
        return json.dumps(value, ensure_ascii=False, default=_mapping_to_dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"it cannot be written as JSON: {error}") from None


def strict_json(value: object, where: str) -> str:
    """Data goes through JSON, so that a template is handed no live object."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=_mapping_to_dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{where} cannot be written as JSON: {error}") from None
    return mended(text)


def refuse_media(parts: Sequence[object]) -> None:
    """For the question that is being asked, whose author can still put it another way."""
    for part in parts:
        if isinstance(part, Mapping) and _is_media(part):
            raise InputError(
                f"a part has type {part['type']!r}: only text is supported, "
                "not images, audio or files"
            )


def without_billing_line(system_text: str) -> str:
    found = _BILLING_LINE.match(system_text)
    return system_text[found.end() :] if found else system_text


def split_reasoning(reply: str) -> tuple[str, str] | None:
    """The reasoning and the answer of a reply that opens with a `<think>` span."""
    found = _OPENING_THOUGHT.match(reply)
    return (found[1].strip("\n"), reply[found.end() :]) if found else None


def mended(text: str) -> str:
    """A client that shortens a text may cut a character in half, which leaves a lone surrogate."""
    return text if text.isascii() else _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text)


def _mapping_to_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a value of type {type(value).__name__}")
    return dict(value)


def _is_media(part: Part) -> bool:
    match part:
        case {"type": "document", "source": {"type": "text" | "content"}}:
            return False
        case {"type": str(kind)}:
            return kind in _MEDIA
    return False


def _titled(part: Part, headings: tuple[str, ...], body: object) -> str:
    entries = body if isinstance(body, list) else [body]
    texts = [part_text(entry) if isinstance(entry, Mapping) else entry for entry in entries]
    return "\n".join(str(text) for text in (*map(part.get, headings), *texts) if text)


def _readable(value: object) -> object:
    """A part of another type, such as a server tool's result, without its opaque fields."""
    if isinstance(value, list):
        return [_readable(entry) for entry in value]
    if not isinstance(value, Mapping):
        return value
    if _is_media(value):
        return part_text(value)
    hidden = _UNSHOWN_KEYS if "type" in value else {"blob"}
    hidden = hidden | {"data"} if value.get("type") == "base64" else hidden
    return {
        key: value[key] if key == "input" else _readable(value[key])
        for key in sorted(value, key=str)
        if key not in hidden and value[key] is not None and not str(key).startswith("encrypted_")
    }
