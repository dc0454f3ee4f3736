import subprocess
import sys

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from colibri_py.errors import CheckpointError, InputError
from colibri_py.text import Detokenizer, PlainParser, load_tokenizer
from tests.text.chats import controls, spell
from tests.text.vocabularies import write_tiktoken_files, write_tokenizer_json_files


@pytest.fixture(scope="module", params=[write_tiktoken_files, write_tokenizer_json_files])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabulary")
    request.param(folder)
    return load_tokenizer(folder)


@given(text=st.text())
def test_streamed_text_survives_a_round_trip(tokenizer, text):
    detokenizer = Detokenizer(tokenizer)
    pieces = map(detokenizer.push, tokenizer.encode(text, allow_control=False))
    assert "".join(pieces) == text
    assert detokenizer.finish() == ""


def test_a_character_is_held_until_it_is_whole(tokenizer):
    ids = tokenizer.encode("🐦", allow_control=False)
    detokenizer = Detokenizer(tokenizer)
    assert [detokenizer.push(token) for token in ids] == ["", "", "", "🐦"]
    assert (detokenizer.push(ids[0]), detokenizer.finish()) == ("", "\ufffd")


def test_control_spellings_count_only_where_allowed(tokenizer):
    text = "".join(tokenizer.control_ids)
    assert tokenizer.encode_prompt(text) == list(tokenizer.control_ids.values())
    ordinary = tokenizer.encode(text, allow_control=False)
    assert (controls(tokenizer, ordinary), spell(tokenizer, ordinary)) == ([], text)


def test_a_raw_reply_spells_out_control_tokens_and_skips_padding(tokenizer):
    (stop,) = tokenizer.stop_ids
    parser = PlainParser(tokenizer)
    assert parser.push(stop).text in ("[EOS]", "<|end_of_text|>")
    assert parser.push(512).text == ""
    assert not tokenizer.is_control(512)


def test_a_lone_surrogate_is_refused(tokenizer):
    with pytest.raises(InputError, match=r"surrogate U\+DC80"):
        tokenizer.encode_prompt("a\udc80")


def test_a_long_run_is_encoded_in_parts(tmp_path):
    write_tiktoken_files(tmp_path, ordinary_tokens=257)  # the last is "aa"
    ids = load_tokenizer(tmp_path).encode("b" + "a" * 25_000, allow_control=False)
    assert ids == [ord("b"), *[256] * 12_499, ord("a"), ord("a")]


def test_added_whitespace_is_text(tmp_path):
    write_tokenizer_json_files(tmp_path, added_tokens=["\t\t"])
    tokenizer = load_tokenizer(tmp_path)
    (token,) = tokenizer.encode("\t\t", allow_control=False)
    assert not tokenizer.is_control(token)


def test_a_sentencepiece_vocabulary(tmp_path):
    pieces = ["<unk>", "<s>", "▁hi", "▁", "<", "s", ">", "<0xC3>", "<0xA9>"]
    model = tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True)
    source = tokenizers.Tokenizer(model)
    source.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    source.decoder = tokenizers.decoders.ByteFallback()
    source.add_special_tokens(["<unk>", "<s>"])
    source.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    source.enable_truncation(2)
    source.save(str(tmp_path / "tokenizer.json"))

    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode_prompt(" hié") == [1, 2, 7, 8]
    assert spell(tokenizer, [2, 7, 8]) == " hié"
    assert tokenizer.encode("<s>", allow_control=False) == [4, 5, 6]


def test_a_folder_may_have_no_tokenizer(tmp_path):
    assert load_tokenizer(tmp_path) is None


@pytest.mark.parametrize(
    ("write", "name", "old", "new", "cause"),
    [
        (write_tiktoken_files, "tiktoken.model", "AQ== 1\n", "AQ==\n", "line 2"),
        (write_tiktoken_files, "tiktoken.model", "AQ== 1\n", "AQ== 0\n", "repeated or missing"),
        (write_tiktoken_files, "tiktoken.model", "AQ== 1\n", "AQE= 1\n", "byte 0x01"),
        (write_tiktoken_files, "tokenizer_config.json", '"511"', '"512"', "256 to 511"),
        (write_tiktoken_files, "tokenizer_config.json", "[UNK]", "[PAD]", "same spelling"),
        (write_tiktoken_files, "tokenizer_config.json", "added_", "", "added_tokens_decoder"),
        (write_tokenizer_json_files, "tokenizer.json", "{", "", "JSON"),
        (write_tokenizer_json_files, "tokenizer.json", '"vocab"', '"v"', "not a valid tokenizer"),
        (write_tokenizer_json_files, "tokenizer_config.json", "_text", "", "not in the vocabulary"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, write, name, old, new, cause):
    write(tmp_path)
    path = tmp_path / name
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))
    with pytest.raises(CheckpointError, match=cause) as caught:
        load_tokenizer(tmp_path)
    assert str(path) in str(caught.value)


def test_libraries_are_imported_only_when_needed():
    program = "import sys, colibri_py.text; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"tiktoken", "tokenizers", "jinja2"} & set(modules)
