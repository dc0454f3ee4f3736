"""What version 1 of a saved conversation holds, beside its format and its version."""

from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict

from colibri_py.text.chat.request import Think
from colibri_py.text.schema import Each, Schema
from colibri_py.text.tokenizers.base import require_unicode


def _whole(text: str) -> str:
    require_unicode(text, "it")  # JSON can spell half of a surrogate pair.
    return text


_Text = Annotated[str, AfterValidator(_whole)]


class _Message(Schema):
    model_config = ConfigDict(extra="forbid")

    role: Literal["system", "user", "assistant"]
    content: _Text
    reasoning_content: _Text = ""


class Contents(Schema):
    think: Think | None = None
    messages: Each[_Message]
