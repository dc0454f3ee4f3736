"""What `tokenizer_config.json` would say for a GGUF file."""

from typing import Any

from colibri_py.errors import CheckpointError
from colibri_py.text.tokenizers.gguf.splitting import SPLITTINGS
from colibri_py.weights.sources.gguf.vocabulary import GgufVocabulary

_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_TEMPLATES = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}


def settings_of(vocabulary: GgufVocabulary) -> dict[str, Any]:
    if vocabulary.is_absent:
        return {}
    settings: dict[str, Any] = {}
    for key, role in _ROLES.items():
        # An ordinary token in a role is a default of config.json, and must remain text.
        if (token := vocabulary.token_in_role(role)) is not None and token in vocabulary.added:
            settings[key] = vocabulary.spellings[token]

    bos = settings.get("bos_token") if prompt_start(vocabulary) else None
    templates = {}
    for name, key in _TEMPLATES.items():
        text = vocabulary.metadata.get(key, "")
        if not isinstance(text, str):
            raise CheckpointError(f"{vocabulary.path}: {key} must be a string")
        if text:
            # llama.cpp starts a chat with the BOS, so some exporters take it out of the template.
            lacks_bos = bos and bos not in text and "bos_token" not in text
            templates[name] = "{{ bos_token }}" + text if lacks_bos else text
    return settings | {"chat_template": templates or None}


def prompt_start(vocabulary: GgufVocabulary) -> list[int]:
    """The BOS, if prompts start with it."""
    model = vocabulary.setting("model", str)
    is_wanted = vocabulary.setting("add_bos_token", bool)
    if model == "gemma4":  # Its first files say no, wrongly.
        is_wanted = True
    elif is_wanted is None:
        splitting = SPLITTINGS.get(vocabulary.setting("pre", str) or "")
        is_wanted = model == "llama" or bool(splitting and splitting.adds_bos)
    bos = vocabulary.token_in_role("bos")
    return [bos] if is_wanted and bos is not None else []
