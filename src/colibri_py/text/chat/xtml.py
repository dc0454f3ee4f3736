"""XTML, the markup of Kimi K3's chats: tags made of control tokens, around ordinary text."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from colibri_py.text.tokenizers.base import Segment, Tokenizer, encode_segments

OPEN = "<|open|>"
CLOSE = "<|close|>"
SEP = "<|sep|>"
END_OF_MESSAGE = "<|end_of_msg|>"


class XtmlWriter:
    """Holds a prompt. Each text is encoded on its own, as the format's token boundaries need."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.segments: list[Segment] = []

    @property
    def ids(self) -> list[int]:
        return encode_segments(self.segments, self._tokenizer)

    def text(self, *texts: str) -> None:
        self.segments += texts

    def open(self, tag: str, **attributes: str) -> None:
        self._control(OPEN)
        self.text(tag)
        for key, value in attributes.items():
            self.text(f" {key}", '="', escaped_attribute(value), '"')
        self._control(SEP)

    @contextmanager
    def element(self, tag: str, **attributes: str) -> Iterator[None]:
        self.open(tag, **attributes)
        yield
        self._control(CLOSE)
        self.text(tag)
        self._control(SEP)

    @contextmanager
    def message(self, **attributes: str) -> Iterator[None]:
        with self.element("message", **attributes):
            yield
        self._control(END_OF_MESSAGE)

    def _control(self, spelling: str) -> None:
        self.segments.append(self._tokenizer.control_ids[spelling])


def escaped_attribute(value: str) -> str:
    return value.replace("&", "&amp;").replace('"', "&quot;")


def parse_tag(header: str) -> tuple[str, dict[str, str]]:
    """Split the text between an open or close token and its sep into name and attributes."""
    name, _, rest = header.strip().partition(" ")
    attributes = {
        key: value.replace("&quot;", '"').replace("&amp;", "&")
        for key, value in re.findall(r'\b(\w++)="([^"]*)"', rest)
    }
    return name, attributes
