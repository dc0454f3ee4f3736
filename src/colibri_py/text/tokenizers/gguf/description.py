"""What `tokenizer.json` would say for a GGUF file."""

from collections import Counter
from typing import Any

from colibri_py.text.tokenizers.gguf.splitting import KIMI, SPLITTINGS
from colibri_py.text.tokenizers.sentencepiece import SPACE, Description
from colibri_py.weights.sources.gguf.vocabulary import GgufVocabulary, TokenType

_LONGEST_PIECE = 512  # characters, as in SentencePiece; finding merges takes the square of it
_BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}
_AS_SPELLED = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)


def description_of(vocabulary: GgufVocabulary) -> Description:
    match model := vocabulary.setting("model", str):
        case "gpt2":
            description = _byte_level(vocabulary)
        case "llama" | "gemma4":
            description = _with_byte_tokens(vocabulary, is_scored=model == "llama")
        case _:
            shown = "missing" if model is None else repr(model[:100])
            raise vocabulary.refuse("model", f"is {shown}: colibri knows gpt2, llama and gemma4")
    description["added_tokens"] = [
        {
            "id": token,
            "content": vocabulary.spellings[token],
            "special": kind != TokenType.USER_DEFINED,
            **_AS_SPELLED,
        }
        for token, kind in sorted(vocabulary.added.items())
    ]
    return description


def ids_by_spelling(vocabulary: GgufVocabulary) -> dict[str, int]:
    spellings = vocabulary.spellings
    if not spellings:
        raise vocabulary.refuse("tokens", "is empty")
    ids = {spelling or f"[EMPTY_{token}]": token for token, spelling in enumerate(spellings)}
    if len(ids) < len(spellings):
        ((repeated, _),) = Counter(filter(None, spellings)).most_common(1)
        raise vocabulary.refuse("tokens", f"has {repeated[:100]!r} more than once")
    return ids


def _byte_level(vocabulary: GgufVocabulary) -> Description:
    name = vocabulary.setting("pre", str)
    if name in (None, "", "default"):
        reason = "does not say how to split a text: convert the model with a newer llama.cpp"
        raise vocabulary.refuse("pre", f"is {repr(name) if name else 'missing'}, which {reason}")
    if name not in SPLITTINGS:
        known = ", ".join(sorted([*SPLITTINGS, KIMI]))
        raise vocabulary.refuse("pre", f"is {str(name)[:100]!r}: colibri knows {known}")
    splitting = SPLITTINGS[name]
    cuts = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, _BYTE_LEVEL]},
        "model": {
            "type": "BPE",
            "vocab": ids_by_spelling(vocabulary),
            "merges": list(vocabulary.strings("merges")),
            "ignore_merges": splitting.takes_whole_words,
        },
        "decoder": _BYTE_LEVEL,
    }


def _with_byte_tokens(vocabulary: GgufVocabulary, *, is_scored: bool) -> Description:
    """Llama 2's has a score for each token, and Gemma 4's has merges."""
    ids = ids_by_spelling(vocabulary)
    merges = _merges_by_score(vocabulary, ids) if is_scored else list(vocabulary.strings("merges"))
    steps: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    ]
    if is_scored and vocabulary.setting("add_space_prefix", bool) is not False:
        steps.insert(0, {"type": "Prepend", "prepend": SPACE})
    unknown = vocabulary.token_in_role("unknown")
    return {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "model": {
            "type": "BPE",
            "vocab": ids,
            "merges": merges,
            "byte_fallback": True,
            "unk_token": None if unknown is None else vocabulary.spellings[unknown],
        },
        "decoder": {"type": "ByteFallback"},
    }


def _merges_by_score(vocabulary: GgufVocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that make a token, and the best scored first."""
    scores = vocabulary.numbers("scores").tolist()
    pieces = {piece: token for piece, token in ids.items() if token not in vocabulary.added}
    if max(map(len, pieces), default=0) > _LONGEST_PIECE:
        raise vocabulary.refuse("tokens", f"has one of more than {_LONGEST_PIECE} characters")

    def rank(piece: str) -> tuple[float, bool, int]:
        # Runs of spaces share one score, and the leftmost pair wins a tie. So one run must grow
        # to its full length before the next begins.
        token, is_run = pieces[piece], not piece.strip(SPACE)
        return -scores[token], is_run, -len(piece) if is_run else token

    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=rank)
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
