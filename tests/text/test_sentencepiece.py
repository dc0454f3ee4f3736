"""Vocabularies with `▁` for a space, and byte tokens for the characters that they lack."""

import pytest

from colibri_py.text import Detokenizer, load_tokenizer
from colibri_py.text.chat.control_marks import ControlMarks
from colibri_py.text.enforce.enforcer import Enforcer
from tests.text.chats import controls, spell
from tests.text.gemma import write_sentencepiece_files

LLAMA = {"opening_space": True, "tokenizer_class": "LlamaTokenizer"}
# The settings, and how each spaces "a<eos>b<eos> c".
STYLES = {
    "gemma": ({"tokenizer_class": "GemmaTokenizer"}, "a<eos>b<eos> c"),
    "llama": (LLAMA, " a<eos>b<eos> c"),
    "legacy": (LLAMA | {"legacy": True}, " a<eos> b<eos> c"),
    "no prefix": (LLAMA | {"add_prefix_space": False}, "a<eos>b<eos> c"),
    "file": (LLAMA | {"tokenizer_class": "PreTrainedTokenizerFast"}, " a<eos> b<eos>  c"),
}
TEXTS = ["the use", " the", "   the  ", "\n\tthe", "é𠜎 the", "a<eos>b<eos> c", "<bos>the", ""]


@pytest.fixture(params=STYLES)
def style(request, tmp_path):
    settings, spaced = STYLES[request.param]
    return load_tokenizer(write_sentencepiece_files(tmp_path, **settings)), spaced


@pytest.mark.slow
def test_ids_are_those_of_transformers(style, tmp_path):
    reference = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    assert [*map(style[0].encode_prompt, TEXTS)] == reference(TEXTS).input_ids


def test_a_control_spelling_in_the_text_moves_no_space(style):
    tokenizer, spaced = style
    marks = ControlMarks(tokenizer)
    prompt = marks.mark("a<eos>b<eos> c")
    assert spell(tokenizer, marks.encode(prompt)) == spaced
    ids = marks.encode(prompt + "<bos>")
    assert (spell(tokenizer, ids), controls(tokenizer, ids)) == (spaced + "<bos>", ["<eos>"] * 2)


def test_a_stream_keeps_its_spaces_and_waits_for_whole_characters(style):
    tokenizer, _ = style
    ids = tokenizer.encode(" the€  ", allow_control=False)
    assert [*map(tokenizer.token_bytes, ids)] == [b" the", b"\xe2", b"\x82", b"\xac", b"  "]
    assert [*map(Detokenizer(tokenizer).push, ids)] == [" the", "", "", "€", "  "]


def test_a_grammar_forces_whole_words_and_lets_bytes_spell_a_character(style):
    tokenizer, _ = style
    enforcer = Enforcer(tokenizer, tokenizer.vocab_size, tokenizer.stop_ids)
    constraint = enforcer.for_text({"type": "regex", "pattern": "use the[éè]"})
    for expected in [b"use"], [b" the"], [b"\xc3"], [b"\xa8", b"\xa9"], [b"<eos>"]:
        allowed = constraint.mask().nonzero()[0].tolist()
        assert [*map(tokenizer.token_bytes, allowed)] == expected
        constraint.push(allowed[0])


def test_an_added_run_of_spaces_is_text(tmp_path):
    tokenizer = load_tokenizer(write_sentencepiece_files(tmp_path, added_tokens=["▁▁▁"]))
    last = tokenizer.vocab_size - 1
    assert (tokenizer.is_control(last), tokenizer.token_bytes(last)) == (False, b"   ")
