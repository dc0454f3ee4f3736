"""How a text is cut into words before merging, by the name in `tokenizer.ggml.pre`.

llama.cpp fixes what each name means, and the patterns come from the models' makers. Where
llama.cpp's differ from the makers', these give llama.cpp's ids.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Splitting:
    """What a name stands for.

    Attributes:
        patterns: Each cuts the pieces of the one before, at both ends of its matches.
        takes_whole_words: A word that is a token is taken, even if merging would not reach it.
        adds_bos: Whether a prompt starts with the BOS, if the file does not say.
    """

    patterns: tuple[str, ...]
    takes_whole_words: bool = False
    adds_bos: bool = False


_CONTRACTION = r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(number: str, letter: str = r"\p{L}") -> tuple[str]:
    signs = rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return (f"{_CONTRACTION}|{_LEAD}[{letter}]+|{number}|{signs}|{_SPACES}",)


def _by_case(number: str, ending: str = "") -> tuple[str]:
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"  # Only ASCII has a case.
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return (rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_DEEPSEEK_SCRIPTS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff&&\\S]+"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)
_DEEPSEEK_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1"
    "\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd"
    "\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d"
    "\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec"
    "\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b"
    "\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
    "\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_DEEPSEEK_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
    r"\s+$",
    _DEEPSEEK_SCRIPTS,
    r"\p{N}+",
)

_NAMES = {
    ("gpt-2", "mpt", "olmo", "granite-docling", "trillion"): Splitting((_GPT2,)),
    ("smollm", "refact", "starcoder", "minerva-7b"): Splitting((_DIGIT, _GPT2)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0"): Splitting(
        _by_letters(_THREE_DIGITS), takes_whole_words=True, adds_bos=True
    ),
    ("dbrx", "smaug-bpe", "chatglm-bpe"): Splitting(_by_letters(_THREE_DIGITS)),
    ("glm4", "glm5"): Splitting(_by_letters(_THREE_DIGITS), takes_whole_words=True),
    ("qwen2", "deepseek-r1-qwen", "megrez"): Splitting(_by_letters(_DIGIT)),
    ("qwen35",): Splitting(_by_letters(_DIGIT, letter=r"\p{L}\p{M}")),
    ("gpt-4o", "llama4"): Splitting(_by_case(_THREE_DIGITS, f"{_CONTRACTION}?")),
    ("tekken", "pixtral"): Splitting(_by_case(_DIGIT), takes_whole_words=True, adds_bos=True),
    ("deepseek-coder",): Splitting(_DEEPSEEK_CODER),
    ("deepseek-llm",): Splitting(_DEEPSEEK_LLM),
}
SPLITTINGS = {name: splitting for names, splitting in _NAMES.items() for name in names}
KIMI = "kimi-k2"  # whose pattern `TiktokenTokenizer` has
