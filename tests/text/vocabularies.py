"""Small tokenizer files in the layouts of Kimi K3 and of Granite."""

import base64
import itertools
import json
import string

import tokenizers

# Offsets from the first control id, as in the released vocabulary.
K3_CONTROL_TOKENS = {
    0: "[BOS]",
    1: "[EOS]",
    2: "<|end_of_msg|>",
    3: "<|open|>",
    4: "<|close|>",
    5: "<|sep|>",
    254: "[UNK]",
    255: "[PAD]",
}

END_OF_TEXT = "<|end_of_text|>"
MERGES = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("e", "r"), ("u", "s"), ("us", "er"), ("Ġ", "Ġ")]
TEMPLATE = """\
{% if tools %}
<|start_of_role|>tools<|end_of_role|>{{ tools | tojson }}<|end_of_text|>
{% endif %}
{% for message in messages %}
<|start_of_role|>{{ message.role }}<|end_of_role|>{{ message.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}
<|start_of_role|>assistant<|end_of_role|>
{%- endif %}
"""


def write_tiktoken_files(folder, ordinary_tokens=256):
    """Write K3-style files with `ordinary_tokens + 256` ids. A byte's id is its value."""
    single_bytes = (bytes([value]) for value in range(256))
    words = (
        "".join(letters).encode()
        for length in itertools.count(2)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    tokens = itertools.islice(itertools.chain(single_bytes, words), ordinary_tokens)
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_text("".join(lines))

    named = {
        str(ordinary_tokens + offset): {"content": spelling}
        for offset, spelling in K3_CONTROL_TOKENS.items()
    }
    config = {"added_tokens_decoder": named, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_tokenizer_json_files(folder, template=TEMPLATE, added_tokens=()):
    """Write a Granite-style byte-level tokenizer with 267 ids, plus `added_tokens`. Id 0 stops."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    spellings = [END_OF_TEXT, *alphabet, *(left + right for left, right in MERGES)]
    vocabulary = {spelling: token for token, spelling in enumerate(spellings)}

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, MERGES))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([END_OF_TEXT, "<|start_of_role|>", "<|end_of_role|>"])
    tokenizer.add_tokens(["<|tool_call|>", *added_tokens])
    tokenizer.save(str(folder / "tokenizer.json"))

    config = {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
