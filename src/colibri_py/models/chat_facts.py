"""What a family knows of its chats, as plain values. `text/` makes a chat format of them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ChatFacts:
    """Tokens are given by their spellings.

    Attributes:
        name: What messages call the family.
        syntax: The module of `text/syntaxes/` for turns in a markup of the family's own.
        built_in_template: Stands in if the folder has no template.
        stop_tokens: They end a turn, beside those that the folder names.
        other_tokens: The other control tokens that the built-in template writes.
        eos_token: If the folder names another, the stop tokens and the template do not apply.
        has_tools: Whether its tool calls can be read.
        tools_template_from: The release whose template has tools, which the built-in one lacks.
    """

    name: str
    syntax: str | None = None
    built_in_template: str | None = None
    stop_tokens: tuple[str, ...] = ()
    other_tokens: tuple[str, ...] = ()
    eos_token: str | None = None
    has_tools: bool = True
    tools_template_from: str | None = None
