"""The tokenizer of a GGUF file, which is of the same class as its folder's."""

from pathlib import Path

from colibri_py.text.tokenizers.base import Tokenizer
from colibri_py.text.tokenizers.config import TokenizerConfig
from colibri_py.text.tokenizers.from_json import BYTE_LEVEL_ALPHABET, JsonTokenizer
from colibri_py.text.tokenizers.gguf.description import description_of, ids_by_spelling
from colibri_py.text.tokenizers.gguf.settings import prompt_start
from colibri_py.text.tokenizers.gguf.splitting import KIMI
from colibri_py.weights.sources.gguf.vocabulary import GgufVocabulary


def load_gguf_tokenizer(path: Path) -> Tokenizer | None:
    vocabulary = GgufVocabulary(path)
    if vocabulary.is_absent:
        return None
    if (vocabulary.setting("model", str), vocabulary.setting("pre", str)) == ("gpt2", KIMI):
        return _kimi_tokenizer(vocabulary)
    return _SingleBosTokenizer(vocabulary)


class _SingleBosTokenizer(JsonTokenizer):
    """It adds no BOS to a prompt that spells its own."""

    def __init__(self, vocabulary: GgufVocabulary) -> None:
        path = vocabulary.path
        super().__init__(description_of(vocabulary), path, TokenizerConfig(path, vocabulary))
        self._bos = prompt_start(vocabulary)

    def encode_prompt(self, text: str) -> list[int]:
        ids = self.encode(text, allow_control=True)
        return ids if ids[:1] == self._bos else self._bos + ids


def _kimi_tokenizer(vocabulary: GgufVocabulary) -> Tokenizer:
    """The ids are tiktoken's ranks, so the merges that the converter derived are not needed."""
    from colibri_py.text.tokenizers.from_tiktoken import TiktokenTokenizer

    if prompt_start(vocabulary):
        raise vocabulary.refuse("add_bos_token", "is true, but Kimi's prompts have no BOS")
    as_latin1 = {ord(letter): byte[0] for letter, byte in BYTE_LEVEL_ALPHABET.items()}
    ranks, control_ids = {}, {}
    for spelling, token in ids_by_spelling(vocabulary).items():
        if token in vocabulary.added:
            control_ids[spelling] = token
        elif BYTE_LEVEL_ALPHABET.keys() >= set(spelling):
            ranks[spelling.translate(as_latin1).encode("latin-1")] = token
        else:
            raise vocabulary.refuse("tokens", f"has {spelling[:100]!r}, which spells no bytes")
    path = vocabulary.path
    return TiktokenTokenizer(ranks, control_ids, path, TokenizerConfig(path, vocabulary))
