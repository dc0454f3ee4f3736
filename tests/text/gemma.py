"""A small vocabulary and template like Gemma 4's, and a model that says what it is asked to."""

import json
import string
import sys
from pathlib import Path

import tokenizers
from tokenizers import decoders, normalizers

from colibri_py import Model, api
from colibri_py.models.chat_facts import ChatFacts
from colibri_py.text import load_chat_format, load_tokenizer
from tests.generate.scripted import ScriptedEngine
from tests.text.chats import spell, user

FACTS = ChatFacts("Gemma 4", syntax="gemma4")
CONTROL_TOKENS = [
    *("<eos>", "<bos>", "<unk>", "<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>"),
    *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'),
]
MERGES = [("t", "h"), ("th", "e"), ("▁", "the"), ("▁", "▁"), ("}", ","), ("u", "s"), ("us", "e")]
# As the published one does, it leaves the turn open after a result unless the message has text.
TEMPLATE = """\
{{ bos_token }}
{%- if enable_thinking or tools %}
{{- '<|turn>system\\n' + ('<|think|>\\n' if enable_thinking else '') }}
{%- for tool in tools or [] %}{{ tool.function.name }};{% endfor %}
{{- '<turn|>\\n' }}
{%- endif %}
{%- for m in messages if m.role != 'tool' %}
{{- '<|turn>' + m.role.replace('assistant', 'model') + '\\n' }}
{%- for call in m.tool_calls %}
{{- '<|tool_call>call:' + call.function.name + '{}<tool_call|>' }}
{%- for result in messages if result.tool_call_id == call.id %}
{{- '<|tool_response>' + result.content + '<tool_response|>' }}
{%- endfor %}
{%- endfor %}
{{- m.content + '<turn|>\\n' if m.content or not m.tool_calls }}
{%- endfor %}
{%- if messages[-1].role != 'tool' %}
{{- '<|turn>model\\n' + ('' if enable_thinking else '<|channel>thought\\n<channel|>') }}
{%- elif enable_thinking %}
{{- '<|channel>thought\\n' }}
{%- endif %}"""


def write_sentencepiece_files(folder, *, opening_space=False, added_tokens=(), **settings):
    """Only ASCII has tokens of its own. With `opening_space`, the file is like Llama 2's."""
    letters = ["▁", "\n", *string.ascii_letters, *string.digits, *string.punctuation]
    single_bytes = [f"<0x{value:02X}>" for value in range(256)]
    spellings = [*CONTROL_TOKENS, *single_bytes, *letters, *map("".join, MERGES)]
    vocabulary = {spelling: token for token, spelling in enumerate(spellings)}
    model = tokenizers.models.BPE(vocabulary, MERGES, unk_token="<unk>", byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    steps = [normalizers.Prepend("▁")] * opening_space + [normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in added_tokens])
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>"}
    config = named | {"chat_template": TEMPLATE} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def asking(written):
    """The messages that make the model write this."""
    return [user(f"[say]{written}[over]")]


class _Parrot(ScriptedEngine):
    stop_ids = frozenset()

    def __init__(self, tokenizer):
        super().__init__([], 10**6)
        self._tokenizer = tokenizer
        self.vocab_size = tokenizer.vocab_size

    def script_for(self, prompt, progress):
        written = spell(self._tokenizer, prompt).rpartition("[say]")[2].partition("[over]")[0]
        return self._tokenizer.encode(written + "<turn|>", allow_control=True)


def parrot(folder):
    tokenizer = load_tokenizer(folder)
    return Model(folder, _Parrot(tokenizer), tokenizer, load_chat_format(folder, FACTS, tokenizer))


if __name__ == "__main__":
    from colibri_py.cli import main

    api.load_model = lambda *args, **kwargs: parrot(Path(sys.argv[2]))
    main()
